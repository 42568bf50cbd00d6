"""A policy in any version, and a world that makes video."""

import numpy as np

import tempoact

RATE, HORIZON = 20, 40


def make_arm(version):
    def policy(batch):
        return np.full((len(batch["joints"]), HORIZON, 7), version, "f4")

    return tempoact.wrap(policy, {"joints": np.zeros(7)}, rate=RATE, version=version)


class World(tempoact.Model):
    rate = 12
    chunk_items = 3

    def open(self, init, seed):
        return {"chunks": 0}

    def step(self, states, inputs):
        frames = np.zeros((self.chunk_items, 480, 832, 3), np.uint8)
        return [({"chunks": x["chunks"] + 1}, {"frames": frames, **x}) for x in states]
