"""Wrapped policies that all have one name."""

import numpy as np

import tempoact


def make_arm(horizon=16, width=7, joints=7, rate=30, version=None):
    def policy(batch):
        return np.zeros((len(batch["q"]), horizon, width))

    return tempoact.wrap(policy, {"q": np.zeros(joints)}, rate=rate, version=version)
