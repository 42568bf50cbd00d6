"""Many pendulums on one server, each with a connection and a clock of its own.

    python examples/fleet.py                  16 stay up, on a policy that takes 0.3 s a call
    python examples/fleet.py --max-batch 1    served one at a time, they fall

Needs `gymnasium`.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor

from pendulum import HORIZON, MOTOR_OFF, RATE, Plant, balance

import tempoact


def run_robot(address, number, seconds):
    with (
        tempoact.connect(address) as client,
        client.control(prefetch=HORIZON // 2, fallback=MOTOR_OFF) as loop,
    ):
        upright = balance(loop, Plant(seed=number), lambda step: step < seconds * RATE)
        return upright, loop.counters


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--robots", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=8)
    parser.add_argument("--max-batch", type=int, default=32)
    args = parser.parse_args()

    limits = {"max_batch": args.max_batch, "max_sessions": args.robots}
    with (
        tempoact.serve(model="pendulum:model", isolation="process", **limits) as runtime,
        ThreadPoolExecutor(args.robots) as pool,
    ):
        robots = range(args.robots)
        results = list(pool.map(lambda n: run_robot(runtime.address, n, args.seconds), robots))
    for number, (upright, counters) in enumerate(results):
        print(f"robot {number:2}: {'up  ' if upright else 'fell'} {counters}")
    print(f"{sum(upright for upright, _ in results)} of {args.robots} stayed up")


if __name__ == "__main__":
    main()
