"""The smallest model, served by two worker processes and used in both ways."""

import numpy as np

import tempoact


class Counter(tempoact.Model):
    rate = 12
    chunk_items = 12
    example_inputs = ({"add": 1},)

    def open(self, init, seed):
        return {"total": np.array(seed)}

    def step(self, states, inputs):
        totals = [state["total"] + each["add"] for state, each in zip(states, inputs, strict=True)]
        return [({"total": total}, {"values": np.full(12, total)}) for total in totals]


with (
    tempoact.serve(model="counter:Counter", workers=2, isolation="process") as runtime,
    tempoact.connect(runtime.address) as client,
    client.open(seed=7) as session,
):
    chunk = session.step({"add": 1})
    print(f"chunk {chunk.index} on {session.worker}: {chunk.data['values'][0]}")

    client.migrate(session.id, "w1")
    session.send({"add": 2})
    for frame in session.frames():
        if frame["values"] > 10:
            break
    print(f"chunk {frame.chunk.index} on {session.worker}: {frame['values']}")
