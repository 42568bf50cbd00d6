"""A chat that remembers you. Quit it, or kill it, and it goes on where it was.

    python examples/chat.py [NAME]

Needs `transformers`, and downloads HuggingFaceTB/SmolLM2-135M-Instruct the first time.
"""

import random
import sys
from dataclasses import dataclass, replace

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import tempoact

WEIGHTS = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPENING = "<|im_start|>system\nYou are a helpful assistant. Keep your answers short."
TURN = "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
TEMPERATURE, TOP_TOKENS = 0.5, 40
MAX_CHARACTERS, MAX_ANSWER_TOKENS, MAX_TOKENS = 1000, 200, 4000


@dataclass(frozen=True)
class Conversation:
    """A session's state. A step makes a new one, so a failed batch can be tried again."""

    cache: torch.Tensor  # of its first tokens: [token, layer, key or value, head, width]
    seed: int
    past: list[int]
    question: str | None
    answer: list[int]  # so far

    @property
    def tokens(self):
        return self.past + self.answer


class Chat(tempoact.Model):
    """Answers {"say": text}, a token at a time. Another text interrupts it."""

    rate = 10  # tokens that a reader takes each second
    example_inputs = ({"say": "Hello!"},)

    def __init__(self, weights=WEIGHTS):
        self.weights = weights

    def load(self, device):
        self.tokenizer = AutoTokenizer.from_pretrained(self.weights)
        network = AutoModelForCausalLM.from_pretrained(self.weights, dtype=torch.float32)
        self.network, config = network.to(device), network.config
        shape = (config.num_hidden_layers, 2, config.num_key_value_heads, config.head_dim)
        self.empty_cache = torch.empty(0, *shape, device=device)

    def open(self, init, seed):
        return Conversation(self.empty_cache, seed, self.tokenizer.encode(OPENING), None, [])

    def reseed(self, chat, seed):
        return replace(chat, seed=seed)

    def check_input(self, value):
        text = value.get("say") if isinstance(value, dict) else None
        if not isinstance(text, str) or len(text) > MAX_CHARACTERS:
            raise ValueError(f'send {{"say": text}}, with at most {MAX_CHARACTERS} characters')

    def step(self, chats, inputs):
        chats = [self.hear(chat, each["say"]) for chat, each in zip(chats, inputs, strict=True)]
        return list(map(self.speak, chats, *self.forward(chats)))

    def hear(self, chat, question):
        """A held input comes with every step, so only a change of it or a new turn is news."""
        if question == chat.question and not self.has_answered(chat):
            return chat
        said = [token for token in chat.answer if token != self.tokenizer.eos_token_id]
        past = chat.past + said + self.tokenizer.encode(TURN.format(question))
        return replace(chat, past=past, question=question, answer=[])

    def has_answered(self, chat):
        return self.tokenizer.eos_token_id in chat.answer or len(chat.answer) >= MAX_ANSWER_TOKENS

    @torch.no_grad()
    def forward(self, chats):
        """Read what each cache lacks, all in one pass. Return the next logits and the caches."""
        caches = [chat.cache for chat in chats]
        device = self.network.device
        unread = [torch.tensor(chat.tokens[len(chat.cache) :], device=device) for chat in chats]
        is_real = torch.cat([pad_mask(caches), pad_mask(unread)], dim=1)
        tokens = pad(unread)
        positions = (is_real.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        cache = DynamicCache(pad(caches).permute(2, 3, 0, 4, 1, 5))
        logits = self.network(tokens, is_real, positions, cache, logits_to_keep=1).logits
        grown = torch.stack([torch.stack([each.keys, each.values]) for each in cache.layers])
        rows = zip(grown.permute(2, 4, 0, 1, 3, 5), is_real, strict=True)
        return logits[:, -1], [row[kept] for row, kept in rows]

    def speak(self, chat, logits, cache):
        # Chance comes from the state alone, so no batch, move or restart changes the text.
        chance = random.Random(f"{chat.seed} {len(chat.tokens)}")
        top = logits.topk(TOP_TOKENS)
        token = chance.choices(top.indices.tolist(), (top.values / TEMPERATURE).softmax(0).tolist())
        after = replace(chat, cache=cache, answer=chat.answer + token)
        output = {"text": self.text_of(after).removeprefix(self.text_of(chat))}
        if len(after.tokens) >= MAX_TOKENS:
            return after, tempoact.Final(output)
        return after, tempoact.Pause(output) if self.has_answered(after) else output

    def text_of(self, chat):
        """A token may hold half a character, which waits for its other half."""
        return self.tokenizer.decode(chat.answer, skip_special_tokens=True).rstrip("\ufffd")

    # Only tokens are kept. The next step makes the cache again from them, in one pass.

    def record(self, chat):
        return {"say": chat.question, "token": chat.answer[-1]}

    def redo(self, chats, records):
        return list(map(self.repeat, chats, records))

    def repeat(self, chat, record):
        if record["token"] not in range(self.network.config.vocab_size):
            raise ValueError("the record has no token of this model")
        chat = self.hear(chat, record["say"])
        return replace(chat, answer=[*chat.answer, record["token"]])

    def export(self, chat):
        return [chat.seed, chat.past, chat.question, chat.answer]

    def restore(self, exported):
        return Conversation(self.empty_cache, *exported)


def pad(rows):
    return pad_sequence(rows, batch_first=True, padding_side="left")


def pad_mask(rows):
    return pad([row.new_ones(len(row), dtype=torch.bool) for row in rows])


def main(name="chat"):
    with (
        tempoact.serve(model=Chat) as server,
        tempoact.connect(server.address) as client,
        client.open(name=name, delivery="lossless") as session,
    ):
        print("Welcome back." if session.resumed else "Say something.", end="\n> ", flush=True)
        for line in sys.stdin:
            session.send({"say": line.strip()})
            for chunk in session.chunks():
                print(chunk.data["text"], end="", flush=True)
                if chunk.paused:
                    break
            print(end="\n> ", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
