"""What can be known before any weight is fetched: hopeless settings, and the memory needed."""

import math

import torch

from tempoact.errors import Error
from tempoact.kernels.device.arena import slot_bytes
from tempoact.kernels.heavy import Footprint
from tempoact.kernels.wan import attention, checkpoint
from tempoact.kernels.wan.dims import CHUNK_LATENTS, FRAMES_PER_LATENT, Dims
from tempoact.kernels.wan.engine import decoder_dtype, slot_layout
from tempoact.kernels.wan.options import WHERE, Options
from tempoact.kernels.wan.paths import Paths, token_dtype
from tempoact.kernels.wan.rowwise import Rowwise
from tempoact.kernels.wan.weights import decoder_shapes

_ADA = (8, 9)  # the first GPUs with FP8 arithmetic
_ROOMY_GPU_BYTES = 40e9  # on a smaller one, the text encoder would take most of the slots

# The released encoders' parameters.
_UMT5 = 5_681_000_000
_UMT5_LAYER = 193_000_000
_WAN_VAE = 150_000_000
_VAE_PEAK_BYTES_PER_PIXEL = 2000
_DECODER_PEAK_COPIES = 3  # of its last activations, which have a quarter of the pixels
_DIT_PEAK_COPIES = 4  # of the feed-forward's hidden rows


def check(options: Options, device: torch.device) -> None:
    problem = _wrong_pictures(options) or _slow_fp8(options, device)
    if problem:
        raise Error("bad_config", f"{WHERE}: {problem}")


def streams_text(options: Options, device: torch.device) -> bool:
    """Whether the text encoder stays on the host, and visits the device a layer at a time."""
    if options.text_encoder_on == "auto" and device.type == "cuda":
        return bool(torch.cuda.get_device_properties(device).total_memory < _ROOMY_GPU_BYTES)
    return options.text_encoder_on == "host"


def footprint(options: Options, device: torch.device) -> Footprint:
    dims, settings, dtype = options.dims, options.settings, token_dtype(options, device)
    decoder_itemsize = decoder_dtype(dtype, device).itemsize
    decoder_bytes = decoder_itemsize * sum(map(math.prod, decoder_shapes(dims).values()))
    fixed_bytes = _dit_bytes(options, dtype) + decoder_bytes
    if _is_released_size(dims):  # other encoders' sizes are known only from their files
        fixed_bytes += _encoder_bytes(options, device, dtype)
    frames = (options.prefilled_frames + CHUNK_LATENTS) * FRAMES_PER_LATENT
    cells = frames * settings.height * settings.width // 4
    decoding = _DECODER_PEAK_COPIES * cells * dims.decoder_widths[-1] * decoder_itemsize
    denoising = _DIT_PEAK_COPIES * settings.rows(CHUNK_LATENTS) * dims.ffn_dim * dtype.itemsize
    paths = Paths(dtype, None, Rowwise(dims.eps, False), attention.Kernel(attention.gathered), {})
    state_bytes = slot_bytes(slot_layout(dims, settings, paths, device))
    return Footprint(fixed_bytes, max(decoding, denoising), state_bytes)


def _dit_bytes(options: Options, dtype: torch.dtype) -> int:
    """The networks for time and for keys are left out, since small tables replace them."""
    linear_itemsize = 1 if options.dtype == "fp8" else dtype.itemsize
    return sum(
        math.prod(shape) * (linear_itemsize if name.startswith("blocks.") else dtype.itemsize)
        for name, shape in options.dit_shapes.items()
        if name.startswith(("blocks.", "text_embedding."))
    )


def _encoder_bytes(options: Options, device: torch.device, dtype: torch.dtype) -> int:
    nbytes = 0
    if options.text_encoder == "umt5":
        nbytes += dtype.itemsize * (_UMT5_LAYER if streams_text(options, device) else _UMT5)
    if options.image_encoder == "wan":
        pixels = options.settings.height * options.settings.width
        nbytes += torch.float32.itemsize * _WAN_VAE + _VAE_PEAK_BYTES_PER_PIXEL * pixels
    return nbytes


def _is_released_size(dims: Dims) -> bool:
    return (dims.dim, dims.num_layers) == (Dims.dim, Dims.num_layers)


def _wrong_pictures(options: Options) -> str | None:
    if options.weights == "random":
        return None
    folder, is_released = checkpoint.as_folder(options.weights), _is_released_size(options.dims)
    reads_text = is_released or (folder / checkpoint.TEXT_FILE).exists()
    if reads_text and options.text_encoder == "none":
        cure = 'remove that line, and set text_encoder_on = "host" if memory is short'
        return f'text_encoder = "none" gives these weights a text that they never saw: {cure}'
    sees = is_released or (folder / checkpoint.VAE_FILE).exists()
    if sees and options.image_encoder == "none" and not (folder / checkpoint.STARTS_FILE).exists():
        return 'image_encoder = "none" starts every world from noise: set image_encoder = "wan"'
    for key in ("num_heads", "text_len", "eps"):  # no tensor's shape would show the mistake
        if is_released and getattr(options.dims, key) != (trained := getattr(Dims, key)):
            return f"these weights give wrong pictures unless {key} is {trained}: remove that line"
    return None


def _slow_fp8(options: Options, device: torch.device) -> str | None:
    """A CPU may run FP8 in any way, since it does so only to show the values."""
    if options.dtype != "fp8" or device.type != "cuda":
        return None
    if torch.cuda.get_device_capability(device) < _ADA:
        return 'this GPU has no FP8 arithmetic, so FP8 would only be slower: set dtype = "bfloat16"'
    if not options.compile:
        return "FP8 is slower than bfloat16 unless it is compiled: set compile = true"
    return None
