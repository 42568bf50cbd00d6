"""Drive a car out of a valley by forking a world-model session and comparing its futures.

    python examples/planner.py

The engine is too weak for the slope, so the best future sometimes leads away from the goal. The
planner never sees the model's state or equations: a fork copies whatever the state is.
"""

import asyncio
import itertools

import numpy as np

import tempoact

GOAL = 0.5
MOVES = {"left": -1.0, "coast": 0.0, "right": 1.0}
LOOKAHEAD_CHUNKS = 2
MOST_MOVES = 30


class Valley(tempoact.Model):
    """The classic mountain car. A chunk is the next 20 positions under one push."""

    rate = 20
    chunk_items = 20
    example_inputs = ({"push": 1.0}, {"push": -1.0})

    def open(self, init, seed):
        return {"position": -0.5, "speed": 0.0}

    def step(self, states, inputs):
        position, speed = np.array([(each["position"], each["speed"]) for each in states]).T
        push = np.array([each["push"] for each in inputs])
        path = []
        for _ in range(self.chunk_items):
            speed = speed + 0.001 * push - 0.0025 * np.cos(3 * position)
            position = np.maximum(position + speed, -1.2)
            speed = np.where(position > -1.2, speed, 0)
            path.append(position)
        return [
            ({"position": positions[-1], "speed": last_speed}, {"positions": positions})
            for positions, last_speed in zip(np.transpose(path), speed, strict=True)
        ]


async def imagine(world, moves):
    """Score a future: reaching the goal is best, and else covering much ground."""
    async with await world.fork() as future:
        chunks = [await future.step({"push": MOVES[move]}) for move in moves]
    path = np.concatenate([chunk.data["positions"] for chunk in chunks])
    return path.max() >= GOAL, np.abs(np.diff(path)).sum()


async def drive(address):
    futures = list(itertools.product(MOVES, repeat=LOOKAHEAD_CHUNKS))
    async with tempoact.connect_async(address) as client, await client.open() as world:
        for count in range(1, MOST_MOVES + 1):
            scores = await asyncio.gather(*(imagine(world, moves) for moves in futures))
            move = futures[scores.index(max(scores))][0]
            positions = (await world.step({"push": MOVES[move]})).data["positions"]
            print(f"{move:>5} to {positions[-1]:+.2f}, the best of {len(futures)} futures")
            if positions.max() >= GOAL:
                print(f"reached the goal in {count} moves")
                return
    raise SystemExit("the car is still in the valley")


if __name__ == "__main__":
    with tempoact.serve(model=Valley) as runtime:
        asyncio.run(drive(runtime.address))
