"""Tensor channels: one for each ordered pair of workers, under a new name after every failure."""

from tempoact.actors.hub.core.members import Worker
from tempoact.actors.hub.core.registry import Registry
from tempoact.actors.messages import cluster


def can_connect(source: Worker, target: Worker) -> bool:
    ours, theirs = source.ready, target.ready
    assert ours is not None and theirs is not None
    return (
        ours.channel_backend is not None
        and ours.channel_backend == theirs.channel_backend
        and ours.channel_loopback == theirs.channel_loopback
    )


class Channels:
    def __init__(self, registry: Registry) -> None:
        self._hub = registry
        self.ends: dict[str, tuple[Worker, Worker]] = {}  # by the name of the process group

    def between(self, source: Worker, target: Worker) -> str | None:
        if not can_connect(source, target):
            return None
        for group, ends in self.ends.items():
            if ends == (source, target):
                return group
        group = f"{source.id}>{target.id}#{next(self._hub.term.serials)}"
        self.ends[group] = (source, target)
        return group

    def pass_on(self, sender: Worker, key: cluster.ChannelKey) -> None:
        ends = self.ends.get(key.group)
        if ends and sender in ends:
            self._hub.tell(ends[ends[0] is sender], key)

    def forget(self, group: str) -> None:
        for worker in self.ends.pop(group, ()):
            self._hub.tell(worker, cluster.ForgetChannel(group))

    def forget_worker(self, worker: Worker) -> None:
        for group in [group for group, ends in self.ends.items() if worker in ends]:
            self.forget(group)
