"""A language model that keeps its KV cache through a handoff and a killed worker.

    python examples/storyteller.py

Needs `transformers`, and downloads distilbert/distilgpt2 the first time.
"""

import os
import signal
from dataclasses import dataclass

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import tempoact

PROMPT = "Long ago, in a village by the sea, there lived"


@dataclass
class Story:
    """All that belongs to one session."""

    cache: DynamicCache
    unread: list[int]  # the tokens that the cache does not hold yet


class Storyteller(tempoact.Model):
    """Continues a prompt greedily, a few tokens at a time."""

    rate = 8  # tokens that a reader takes each second
    chunk_items = 4
    steps_in_place = True  # transformers appends to the cache, so a step cannot be retried
    example_init, example_inputs = PROMPT, (None,)

    def __init__(self, name="distilbert/distilgpt2"):
        self.name = name

    def load(self, device):
        self.tokenizer = AutoTokenizer.from_pretrained(self.name)
        self.network = AutoModelForCausalLM.from_pretrained(self.name).to(device)

    def open(self, init, seed):
        tokens = self.tokenizer.encode(init) if isinstance(init, str) else []
        if not tokens or not self.has_room(len(tokens)):
            raise ValueError("init must be a prompt that is not empty and fits the model")
        return Story(DynamicCache(), tokens)

    def step(self, states, inputs):
        return [(story, self.next_chunk(story)) for story in states]

    def export(self, story):
        layers = [(layer.keys, layer.values) for layer in story.cache.layers]
        return {"layers": layers, "unread": story.unread}

    def restore(self, exported):
        return Story(DynamicCache(exported["layers"]), exported["unread"])

    def next_chunk(self, story):
        text = self.tokenizer.decode([self.next_token(story) for _ in range(self.chunk_items)])
        goes_on = self.has_room(story.cache.get_seq_length() + 1)
        return {"text": text} if goes_on else tempoact.Final(text=text)

    @torch.inference_mode()
    def next_token(self, story):
        tokens = torch.tensor([story.unread], device=self.network.device)
        logits = self.network(tokens, story.cache).logits
        story.unread = [int(logits[0, -1].argmax())]
        return story.unread[0]

    def has_room(self, length):
        return length + self.chunk_items <= self.network.config.max_position_embeddings


def tell(client, disturb):
    """Return six chunks of the story. With `disturb`, move its session and kill its worker."""
    pids = {worker["id"]: worker["pid"] for worker in client.status()["workers"]}
    with client.open(PROMPT) as session:
        story = ""
        for index in range(6):
            if disturb and index == 2:
                client.migrate(session.id, "w1" if session.worker == "w0" else "w0")
            if disturb and index == 4:
                os.kill(pids[session.worker], signal.SIGKILL)
            text = session.step(None).data["text"]
            print(f"  {session.worker}, epoch {session.epoch}: {text!r}")
            story += text
        return story


def main():
    with (
        tempoact.serve(model=Storyteller, workers=2, isolation="process") as runtime,
        tempoact.connect(runtime.address) as client,
    ):
        print("Undisturbed:")
        calm = tell(client, disturb=False)
        print("With a handoff and a killed worker:")
        disturbed = tell(client, disturb=True)
    print("The same text:" if calm == disturbed else "ANOTHER TEXT:", PROMPT + disturbed)


if __name__ == "__main__":
    main()
