"""Drive a car out of a valley by trying its futures side by side, in a vector of a world model.

    python examples/planner.py

The engine is too weak for the slope, so the best future sometimes leads away from the goal. The
planner never sees the model's state or equations: a copy takes whatever the state is.
"""

import itertools

import numpy as np

import tempoact

GOAL = 0.5
MOVES = {"left": -1.0, "coast": 0.0, "right": 1.0}
LOOKAHEAD_CHUNKS = 2
FUTURES = list(itertools.product(MOVES, repeat=LOOKAHEAD_CHUNKS))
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


def drive(client):
    """Row i of the vector tries future i. The best first move is then the one that happened."""
    pushes = np.array([[MOVES[move] for move in moves] for moves in FUTURES])
    with client.open_vector(len(FUTURES)) as cars:
        for count in range(1, MOST_MOVES + 1):
            first = cars.step({"push": pushes[:, 0]}).data["positions"]
            with cars.fork() as imagined:
                later = [imagined.step({"push": push}).data["positions"] for push in pushes.T[1:]]
            best = max(range(cars.rows), key=lambda row: score([x[row] for x in (first, *later)]))
            cars.copy(best, range(cars.rows))
            move, position = FUTURES[best][0], first[best, -1]
            print(f"{move:>5} to {position:+.2f}, the best of {len(FUTURES)} futures")
            if first[best].max() >= GOAL:
                print(f"reached the goal in {count} moves")
                return
    raise SystemExit("the car is still in the valley")


def score(chunks):
    """Reaching the goal is best, and else covering much ground."""
    path = np.concatenate(chunks)
    return path.max() >= GOAL, np.abs(np.diff(path)).sum()


if __name__ == "__main__":
    with tempoact.serve(model=Valley) as runtime, tempoact.connect(runtime.address) as client:
        drive(client)
