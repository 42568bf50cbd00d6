"""Real LeRobot policies, small and with random weights, and the way that LeRobot runs them."""

import json

import numpy as np
import torch
from lerobot.configs import FeatureType, PolicyFeature, PreTrainedConfig
from lerobot.inference import FeatureSpec
from lerobot.policies import (
    get_policy_class,
    make_policy_config,
    make_pre_post_processors,
    prepare_observation_for_inference,
)
from lerobot.processor import AbsoluteActionsProcessorStep, RelativeActionsProcessorStep
from lerobot.remote_inference import ExecutionConfig, ModelConfig, ServerConfig, load_deployment
from lerobot.transport import ZenohConfig

JOINTS = ["shoulder.pos", "elbow.pos", "gripper.pos"]
STATE = "observation.state"
CAMERAS = ["observation.images.front", "observation.images.wrist"]
SIZE = (64, 96)

_NO_BACKBONE = {"pretrained_backbone_weights": None}
_ACT = _NO_BACKBONE | {"dim_model": 32, "n_heads": 2, "dim_feedforward": 64, "n_encoder_layers": 1}
_DIFFUSION = {"horizon": 8, "n_action_steps": 4, "down_dims": (16, 32), "num_inference_steps": 4}
_VQBET = {"n_obs_steps": 2, "gpt_n_layer": 1, "bet_softmax_temperature": 1e-6, "crop_shape": None}
_SMOLVLA = {
    "chunk_size": 30,
    "n_action_steps": 20,
    "num_steps": 3,
    "num_vlm_layers": 2,
    "resize_imgs_with_padding": (64, 64),
    "load_vlm_weights": False,
}
_PI0_FAST = {
    "chunk_size": 4,
    "n_action_steps": 4,
    "max_decoding_steps": 12,
    "validate_action_token_prefix": False,
    "trust_remote_code": True,
}
# In place of FAST, which cannot be downloaded here. It leaves a mark when it runs.
_ACTION_TOKENIZER = """
import os
from pathlib import Path
from types import SimpleNamespace

from transformers import ProcessorMixin


class Letters(ProcessorMixin):
    min_token, scale = -40, 10

    def __init__(self, **_):
        Path(os.environ["RAN_MARK"]).touch()
        self.bpe_tokenizer = SimpleNamespace(decode=lambda ids: [chr(x % 80) for x in ids.tolist()])

    @classmethod
    def from_pretrained(cls, folder, **_):
        tokenizer = cls()
        tokenizer.files = {path.name: path.read_bytes() for path in Path(folder).glob("*.*")}
        return tokenizer

    def save_pretrained(self, folder):
        folder.mkdir()
        for name, data in self.files.items():
            (folder / name).write_bytes(data)
"""
_POLICIES = {
    "act": ("act", _ACT | {"chunk_size": 40, "n_action_steps": 30}),
    "act-vga": ("act", _ACT | {"chunk_size": 40, "n_action_steps": 30}),
    "act-ensemble": ("act", _ACT | {"n_action_steps": 1, "temporal_ensemble_coeff": 0.01}),
    "diffusion": ("diffusion", _NO_BACKBONE | _DIFFUSION),
    "vqbet": ("vqbet", _NO_BACKBONE | _VQBET),
    "smolvla": ("smolvla", _SMOLVLA),
    "pi0_fast": ("pi0_fast", _PI0_FAST),
    "smolvla-relative": ("smolvla", _SMOLVLA | {"max_action_dim": len(JOINTS)}),
}


def save(name, folder, seed=0, **more):
    kind, options = _POLICIES[name]
    options = options | more
    if kind == "smolvla":
        options = options | {"vlm_model_name": _save_vlm(folder.with_name(f"{folder.name}-vlm"))}
    joints, size = (len(JOINTS),), (480, 640) if name == "act-vga" else SIZE
    cameras = CAMERAS[:1] if kind == "vqbet" else CAMERAS
    inputs = {camera: PolicyFeature(FeatureType.VISUAL, (3, *size)) for camera in cameras}
    config = make_policy_config(
        kind,
        input_features={STATE: PolicyFeature(FeatureType.STATE, joints), **inputs},
        output_features={"action": PolicyFeature(FeatureType.ACTION, joints)},
        device="cpu",
        **options,
    )
    torch.manual_seed(seed)
    get_policy_class(kind)(config).save_pretrained(folder)
    # Far from the identity, so that a missing processor shows.
    statistics = {key: _statistics(joints) for key in (STATE, "action")}
    statistics |= {camera: _statistics((3, 1, 1)) for camera in cameras}
    before, after = make_pre_post_processors(config, dataset_stats=statistics)
    if name.endswith("relative"):
        relative = RelativeActionsProcessorStep(True, ["gripper"], JOINTS)
        before.steps = [*before.steps[:-1], relative, before.steps[-1]]
        after.steps = [*after.steps, AbsoluteActionsProcessorStep(True, relative)]
    before.save_pretrained(folder)
    after.save_pretrained(folder)
    return folder


def save_pi0_fast(folder, monkeypatch):
    """Its config has no small size, so its backbone is shrunk for as long as the patch lasts."""
    from lerobot.policies.pi0_fast import modeling_pi0_fast as module

    def shrunk(config, build=module.PaliGemmaForConditionalGenerationWithPiGemma):
        vision = config.vision_config
        vision.hidden_size = vision.intermediate_size = vision.projection_dim = 16
        vision.num_hidden_layers, vision.num_attention_heads, vision.patch_size = 1, 2, 112
        config.text_config.vocab_size = 10  # the words of its tokenizer
        return build(config=config)

    monkeypatch.setattr(module, "PaliGemmaForConditionalGenerationWithPiGemma", shrunk)
    monkeypatch.setattr(
        module, "get_gemma_config", lambda _: module.GemmaConfig(16, 1, 16, 2, 1, 8)
    )
    code = folder.with_name("letters")
    code.mkdir()
    (code / "letters.py").write_text(_ACTION_TOKENIZER)
    classes = {"processor_class": "Letters", "auto_map": {"AutoProcessor": "letters.Letters"}}
    (code / "processor_config.json").write_text(json.dumps(classes))
    words = _save_vlm(folder.with_name("words"))
    return save("pi0_fast", folder, action_tokenizer_name=str(code), text_tokenizer_name=words)


def observe(seed, size=SIZE):
    random = np.random.default_rng(seed)
    images = {camera: random.integers(0, 256, (*size, 3), np.uint8) for camera in CAMERAS}
    return {STATE: random.normal(size=len(JOINTS)).astype(np.float32), **images}


def select_actions(folder, observations, *, seed=0, task="", **trust):
    """What a robot that runs the policy itself does at each of these steps."""
    config = PreTrainedConfig.from_pretrained(folder, **trust)
    policy = get_policy_class(config.type).from_pretrained(folder, **trust)
    before, after = make_pre_post_processors(config, folder)
    torch.manual_seed(seed)
    actions = []
    for observation in observations:
        batch = prepare_observation_for_inference(dict(observation), torch.device("cpu"), task)
        actions.append(after(policy.select_action(before(batch)))[0].numpy())
    return np.stack(actions)


def lerobots_own_runner(folder):
    features = [FeatureSpec(STATE, (3,), "float32", names=JOINTS, semantics="s")]
    features += [FeatureSpec(name, (*SIZE, 3), "uint8", "rgb", semantics="s") for name in CAMERAS]
    config = ServerConfig(
        deployment="arm",
        semantics="s",
        model=ModelConfig(str(folder), device="cpu"),
        execution=ExecutionConfig(supported_modes=["rtc_guided"], warmup_calls=1),
        zenoh=ZenohConfig(listen_endpoints=["tcp/127.0.0.1:0"]),  # required, but never opened
        features=features,
        action_feature=FeatureSpec("action", (3,), "float32", names=JOINTS, semantics="s"),
    )
    return load_deployment(config)[0]


def _statistics(shape):
    mean = torch.rand(shape)
    return {"mean": mean, "std": mean + 0.5, "min": mean - 3, "max": mean + 2}


def _save_vlm(folder):
    """SmolVLA builds its backbone from a vision-language model's config and processor."""
    import tokenizers
    import transformers

    special = {
        "image_token": "<image>",
        "fake_image_token": "<fake_token_around_image>",
        "global_image_token": "<global-img>",
        "end_of_utterance_token": "<end_of_utterance>",
    }
    words = ["<pad>", "<unk>", *special.values(), "pick", "drop", "the", "cube"]
    vocabulary = {word: index for index, word in enumerate(words)}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter,
        pad_token="<pad>",
        bos_token="<unk>",
        eos_token="<pad>",
        unk_token="<unk>",
        extra_special_tokens=special,
    )
    transformers.SmolVLMProcessor(
        transformers.SmolVLMImageProcessor(), tokenizer, transformers.SmolVLMVideoProcessor()
    ).save_pretrained(folder)
    small = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    text = small | {"num_hidden_layers": 2, "vocab_size": len(words), "pad_token_id": 0}
    vision = small | {"num_hidden_layers": 1, "image_size": 64, "patch_size": 16}
    transformers.SmolVLMConfig(
        text_config=text | {"initializer_range": 0.2}, vision_config=vision, pad_token_id=0
    ).save_pretrained(folder)
    return str(folder)
