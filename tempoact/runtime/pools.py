"""What the director and the workers are told of each pool in a config."""

from dataclasses import asdict, replace

from tempoact.actors.hub.pools.pool import PoolSpec
from tempoact.config import BRIDGES, Config
from tempoact.runtime.importing import build_policy

# What only makes sense on the hub's host is not passed on to workers that join.
_HUB_ONLY = (
    "bind",
    "dispatch_log",
    "keys",
    "link_host",
    "metrics_bind",
    "probe_bind",
    "profile",
    "store",
    "store_expiry_s",
    *BRIDGES,
)


def pool_specs(config: Config) -> dict[str, PoolSpec]:
    return {
        name: PoolSpec(
            pool,
            build_policy(pool.policy),
            {key: value for key, value in asdict(pool).items() if key not in _HUB_ONLY},
        )
        for name, pool in config.pools().items()
    }


def local_worker_configs(config: Config) -> dict[str, Config]:
    """A worker shares its memory and cores with all others on its kind of device, in any pool."""
    pools, configs = config.pools(), {}
    for name, pool in pools.items():
        sharing = [each for each in pools.values() if each.device == pool.device]
        workers = sum(each.max_workers or each.workers for each in sharing)
        pool = replace(pool, store=None, store_expiry_s=None)  # its address may hold a password
        configs[name] = replace(pool, workers=workers, min_workers=None, max_workers=None)
    return configs
