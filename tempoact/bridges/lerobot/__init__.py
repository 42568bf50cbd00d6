"""The protocol of LeRobot 0.7's remote client, for many robots. See docs/reference/bridges.md."""

from typing import Any

from tempoact.bridges.bridge import Bridge
from tempoact.bridges.lerobot.contract import TABLE, LeRobotOptions
from tempoact.bridges.options import parse_options
from tempoact.config import Config
from tempoact.errors import require


def start(options: dict[str, Any], hub_address: str, config: Config) -> Bridge:
    table = parse_options(LeRobotOptions, options, config, TABLE)
    host, port = table.host_and_port("tcp", config, TABLE)
    module = require("tempoact.bridges.lerobot.endpoint", "lerobot")
    endpoint = module.Endpoint(host, port, table, config)
    bridge = Bridge(endpoint, hub_address, table.timeout_s)
    bridge.check = endpoint.check
    return bridge
