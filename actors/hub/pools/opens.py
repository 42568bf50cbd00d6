"""An Open: the pool that it goes to, and the session that it replaces."""

from tempoact.actors.hub.copies.parking import REPLACED
from tempoact.actors.hub.pools.adoption import Adoption
from tempoact.actors.hub.pools.pool import Pool, Pools
from tempoact.actors.messages import client


def open_session(pools: Pools, adoption: Adoption, link: str, spec: client.Open) -> None:
    (pool := pools.to_open(spec)).open(link, spec)
    if spec.session in pool.lifecycle.sessions:
        adoption.dismiss(spec.session)
        end_replaced(pools, adoption, link, spec, pool)


def end_replaced(
    pools: Pools, adoption: Adoption, link: str, spec: client.Open, pool: Pool
) -> None:
    """Admission has ended it if it was in the same pool."""
    old = pools.session(spec.replaces or "")
    if old and old.link == link and old.spec.model != pool.name:
        pools.of_session(old.id).parking.replace(old)
    elif spec.replaces and adoption.is_waiting(link, spec.replaces):
        adoption.end_waiting(link, client.Closed(spec.replaces, "closed", *REPLACED.args))
