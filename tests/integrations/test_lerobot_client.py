"""LeRobot's own remote client against the bridge.

Its Zenoh settings turn off multicast and gossip, and the bridge's are the same. Zenoh's threads
outlive its sessions, so all of its tests are in this module, and share one network namespace.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from uuid import uuid4

import numpy as np
import pytest
import torch
from lerobot.inference import (
    ChunkRequest,
    ExecutionMode,
    ObservationSnapshot,
    RemoteInferenceConfig,
)
from lerobot.policies import QueueSnapshot
from lerobot.remote_inference import (
    AdmissionDeniedError,
    ProtocolError,
    RemoteClient,
    RequestCancelled,
)
from lerobot.transport import Envelope, RGBImage, TransportError, decode_message, encode_message
from lerobot_policies import (
    CAMERAS,
    JOINTS,
    STATE,
    lerobots_own_runner,
    observe,
    save,
    select_actions,
)
from namespaces import lone_host
from support import wait_for

import tempoact
from tempoact.kernels.lerobot.model import LeRobot

TABLE = {"bind": "127.0.0.1:0", "deployment": "arms", "semantics": "radians", "joints": JOINTS}
PATIENCE_S = 60


@pytest.fixture(scope="module", autouse=True)
def _own_network():
    with lone_host() as host, host:
        yield


class Echo(tempoact.Model):
    """Any model can serve these robots. Its actions are the state, and then the episode."""

    rate, chunk_items = 30, 4
    example_inputs = ({STATE: np.zeros(3)},)

    def __init__(self):
        self.may_step = threading.Event()
        self.may_step.set()
        self.steps = 0

    def open(self, init, seed):
        return {}

    def step(self, states, inputs):
        self.steps += len(inputs)
        assert self.may_step.wait(PATIENCE_S)
        return [({}, {"actions": self._act(each)}) for each in inputs]

    def _act(self, value):
        actions = np.tile(value[STATE], (4, 1))
        actions[1:] = value.get("control", {}).get("episode", 0)
        if value.get("task") == "narrow":
            return actions[:, :1]
        return actions * np.nan if value.get("task") == "fail" else actions


def serve_checkpoint(folder, **config):
    options = {"weights": folder, "rate": 30}
    return tempoact.serve(model="lerobot", model_options=options, lerobot=TABLE, **config)


def connect(runtime, **options):
    timeouts = {"handshake_timeout_s": PATIENCE_S, "action_timeout_s": PATIENCE_S}
    config = RemoteInferenceConfig(
        endpoint=runtime.addresses["lerobot"],
        deployment="arms",
        semantics="radians",
        **timeouts | options,
    )
    return closing(RemoteClient.connect(config))


def admit(client):
    offer = client.capabilities
    client.admit(
        features=offer.features,
        action_feature=offer.action_feature,
        semantics="radians",
        action_interval=1 / 30,
        mode=client.config.mode,
    )


@contextmanager
def robot(runtime, **options):
    with connect(runtime, **options) as client:
        admit(client)
        yield client


def infer(client, observation, *, task="", rest=(None, None), delay=0, **options):
    names = [feature.name for feature in client.capabilities.features]
    arrays = {name: observation[name] for name in names if name in observation}
    request = ChunkRequest(
        request_id=uuid4().hex,
        generation=client.generation,
        observation=ObservationSnapshot(arrays, 1.5, task, 0, "seen", action_cursor=0),
        continuation=QueueSnapshot(0, 0, 0, *rest, provenance=()),
        mode=ExecutionMode(client.config.mode),
        delay=delay,
        submitted_at=time.monotonic(),
    )
    return client.infer(request, **options)


def sessions(runtime):
    with tempoact.connect(runtime.address) as client:
        return client.status()["sessions"]


def assert_close(actual, expected, tolerance=2e-4):
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.timeout(600)
def test_robots_with_real_cameras_share_a_batch(checkpoint):
    sizes, delay_s = [], 0

    class Counting(LeRobot):
        def step(self, states, inputs):
            sizes.append(len(inputs))
            time.sleep(delay_s)  # so that the others' requests gather meanwhile
            return super().step(states, inputs)

    model = Counting(weights=checkpoint("act-vga"), rate=30)
    observations = [observe(seed, (480, 640)) for seed in range(4)]
    with tempoact.serve(model=model, lerobot=TABLE, max_batch=3) as runtime, ExitStack() as stack:
        kinds = [{}, {"chunk_merge": "append"}, {"zenoh_mode": "client"}, {"encoding": "jpeg"}]
        robots = [stack.enter_context(robot(runtime, **options)) for options in kinds]
        assert {each.artifact_identity for each in robots} == {model.fingerprint()}
        sizes.clear()
        delay_s = 1
        with ThreadPoolExecutor(len(robots)) as pool:
            chunks = list(pool.map(infer, robots, observations))
    assert sum(sizes) == 4 and max(sizes) > 1
    # The last robot's JPEG is lossy, so LeRobot's own codec says what the policy should have seen.
    sent = {name: RGBImage(observations[3][name], "jpeg") for name in CAMERAS}
    observations[3] |= decode_message(encode_message(Envelope("describe", body=sent))).body
    for chunk, observation in zip(chunks, observations, strict=True):
        expected = select_actions(checkpoint("act-vga"), [observation] * 30)
        assert_close(chunk.canonical_actions, expected)


@pytest.mark.timeout(600)
def test_lerobot_rollout_drives_several_arms_at_once(checkpoint, tmp_path):
    logs = [tmp_path / f"{seed}.jsonl" for seed in range(2)]
    with serve_checkpoint(checkpoint("act"), max_batch=2) as runtime, ExitStack() as stack:
        arms = []
        for seed, log in enumerate(logs):
            flags = {
                "robot.type": "still_arm",
                "robot.seed": seed,
                "robot.log": log,
                "robot.calibration_dir": tmp_path,
                "inference.type": "remote",
                "inference.endpoint": runtime.addresses["lerobot"],
                "inference.deployment": "arms",
                "inference.semantics": "radians",
                "inference.action_starvation_grace_s": PATIENCE_S,  # for a busy machine
                "play_sounds": "false",
                "return_to_initial_position": "false",
            }
            script = Path(__file__).with_name("lerobot_robot.py")
            command = [sys.executable, script, *(f"--{k}={v}" for k, v in flags.items())]
            log.touch()
            arms.append(stack.enter_context(subprocess.Popen(command)))
            stack.callback(arms[-1].kill)
        while min(log.read_text().count("\n") for log in logs) < 100:
            assert [arm.poll() for arm in arms] == [None, None]
            time.sleep(0.1)
        assert len(sessions(runtime)) == 2
        arms[0].send_signal(signal.SIGINT)
        assert arms[0].wait() == 0
        arms[1].kill()  # which says no goodbye
        wait_for(lambda: not sessions(runtime))
    for seed, log in enumerate(logs):
        commands = np.array([json.loads(line) for line in log.read_text().splitlines()[:100]])
        # What it sees never changes, so every chunk is the same. It may also hold its place.
        chunk = select_actions(checkpoint("act"), [observe(seed)] * 30)
        errors = np.abs(commands[:, None] - [*chunk, observe(seed)[STATE]]).max(axis=2)
        assert errors.min(axis=1).max() < 2e-4
        assert len(set(errors.argmin(axis=1))) > 10


def test_real_time_chunking_and_plain_chunks_are_served_side_by_side(checkpoint):
    runner, task = lerobots_own_runner(checkpoint("smolvla")), "pick the cube"
    with (
        serve_checkpoint(checkpoint("smolvla"), max_batch=2) as runtime,
        robot(runtime, mode="rtc_guided") as guided,
        robot(runtime) as plain,
    ):
        for field in ("prediction_steps", "execution_steps", "rtc_horizon"):
            assert getattr(guided.capabilities, field) == getattr(runner.capabilities, field)
        first = infer(guided, observe(0), task=task)
        rest = first.model_actions[6:], first.canonical_actions[6:]
        second = infer(guided, observe(1), task=task, rest=rest, delay=3)
        chunks = [infer(plain, observe(seed), task=task).canonical_actions for seed in range(2)]
    torch.manual_seed(0)
    runner.predict(ObservationSnapshot(observe(0), 0, task), mode="rtc_guided")
    expected = runner.predict(
        ObservationSnapshot(observe(1), 0, task),
        mode="rtc_guided",
        inference_delay=3,
        model_continuation=rest[0],
    )
    assert_close(second.canonical_actions, expected.canonical_actions)
    observations = [observe(0)] * 20 + [observe(1)] * 20
    assert_close(torch.cat(chunks), select_actions(checkpoint("smolvla"), observations, task=task))


@pytest.mark.timeout(600)
def test_a_robot_goes_on_when_its_worker_is_killed(checkpoint):
    config = {"isolation": "process", "workers": 2, "max_batch": 1}
    with (
        serve_checkpoint(checkpoint("act"), **config) as runtime,
        tempoact.connect(runtime.address) as client,
        robot(runtime) as arm,
    ):
        before = infer(arm, observe(0)).canonical_actions
        status = client.status()
        [session] = status["sessions"]
        [owner] = [each for each in status["workers"] if each["id"] == session["worker"]]
        os.kill(owner["pid"], signal.SIGKILL)
        assert_close(infer(arm, observe(0)).canonical_actions, before)


class Forgetful(Echo):
    recovery = "reopen"


def test_a_robot_stops_when_a_killed_worker_takes_its_policys_state():
    with (
        tempoact.serve(
            model=f"{__name__}:Forgetful", isolation="process", lerobot=TABLE
        ) as runtime,
        tempoact.connect(runtime.address) as client,
        robot(runtime) as arm,
    ):
        infer(arm, observe(0))
        os.kill(client.status()["workers"][0]["pid"], signal.SIGKILL)
        with pytest.raises(ProtocolError, match="has begun afresh"):
            infer(arm, observe(0))


def test_a_policy_with_history_is_refused_at_the_start(checkpoint):
    with pytest.raises(tempoact.Error, match=r"\[lerobot\].*no history"):
        serve_checkpoint(checkpoint("diffusion"), max_batch=1)


def test_a_port_in_use_fails_the_start():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        table = TABLE | {"bind": f"127.0.0.1:{holder.getsockname()[1]}"}
        with pytest.raises(tempoact.Error, match=r"already in use.*start_failed"):
            tempoact.serve(model=Echo, lerobot=table)


def test_the_bridge_listens_only_on_its_address():
    with tempoact.serve(model=Echo, lerobot=TABLE) as runtime:
        listed = subprocess.run(["ss", "-Hltun"], capture_output=True, text=True, check=True)
        addresses = {line.split()[4] for line in listed.stdout.splitlines()}
        assert addresses == {each.rpartition("/")[2] for each in runtime.addresses.values()}


def test_a_robot_picks_its_pool():
    models = {"other": {"model": "support:Adder"}, "arm": {"model": f"{__name__}:Echo"}}
    with (
        tempoact.serve(models=models, lerobot=TABLE | {"model": "arm"}) as runtime,
        robot(runtime) as arm,
    ):
        assert_close(infer(arm, observe(0)).canonical_actions[0], observe(0)[STATE])


def test_a_wrapped_policy_can_serve_these_robots():
    example = {STATE: np.zeros(3), CAMERAS[0]: np.zeros((480, 640, 3), np.uint8), "task": ""}
    model = tempoact.wrap(lambda batch: np.stack([batch[STATE]] * 4, axis=1), example, rate=30)
    with (
        tempoact.serve(model=model, lerobot=TABLE, max_message_bytes=2**20) as runtime,
        robot(runtime) as arm,
    ):
        with pytest.raises(ProtocolError, match=r"\(480, 640, 3\)"):
            infer(arm, observe(0, (600, 800)))
        chunk = infer(arm, observe(0, (480, 640)))
        assert_close(chunk.canonical_actions, [observe(0, (480, 640))[STATE]] * 4)


def test_a_robot_that_comes_after_an_upgrade_is_offered_the_new_policy(checkpoint, tmp_path):
    newer = save("act", tmp_path / "newer", seed=1)
    with serve_checkpoint(checkpoint("act"), max_batch=1) as runtime, robot(runtime) as early:
        command = [Path(sys.executable).with_name("tempoact"), "worker", "--join", runtime.address]
        command += ["--upgrade", "--set", f"model_options.weights={newer}"]

        def is_offered():
            assert worker.poll() is None
            with connect(runtime) as client:
                return client.artifact_identity != early.artifact_identity

        with subprocess.Popen(command) as worker, ExitStack() as stack:
            stack.callback(worker.kill)
            while not is_offered():
                time.sleep(0.5)
            late = stack.enter_context(robot(runtime))
            expected = select_actions(newer, [observe(0)] * 30)
            assert_close(infer(late, observe(0)).canonical_actions, expected)
            expected = select_actions(checkpoint("act"), [observe(0)] * 30)
            assert_close(infer(early, observe(0)).canonical_actions, expected)


def test_a_reset_abandons_a_step_and_begins_an_episode():
    model = Echo()
    with tempoact.serve(model=model, lerobot=TABLE) as runtime, robot(runtime) as arm:
        model.may_step.clear()
        model.steps = 0
        with pytest.raises(RequestCancelled):
            infer(arm, observe(0), cancelled=lambda: model.steps == 1)
        arm.control("reset", 1)  # which does not wait for the model
        model.may_step.set()
        assert_close(infer(arm, observe(1)).canonical_actions[:2], [observe(1)[STATE], [1] * 3])
        arm.control("invalidate", 2)
        assert_close(infer(arm, observe(2)).canonical_actions[:2], [observe(2)[STATE], [1] * 3])
        with pytest.raises(ProtocolError, match="later generation"):
            arm.control("reset", 1)


def test_a_full_server_says_busy_until_a_robot_leaves():
    config = {"lerobot": TABLE | {"timeout_s": 3}, "max_sessions": 1}
    with tempoact.serve(model=Echo, **config) as runtime:
        with robot(runtime), pytest.raises(AdmissionDeniedError), robot(runtime):
            pass
        with robot(runtime) as arm:
            infer(arm, observe(0))


@pytest.fixture(scope="module")
def echo(_own_network):
    with tempoact.serve(model=Echo, lerobot=TABLE | {"expire_s": 2, "bounds": [-9, 9]}) as runtime:
        yield runtime


@pytest.mark.parametrize(
    ("observation", "task", "code", "reason"),
    [
        ({STATE: np.zeros(4, np.float32)}, "", "malformed", r"observation.state.*\(3,\)"),
        ({}, "", "malformed", "observation.state"),
        (observe(0), "fail", "execution", "NaN"),
        (observe(0), "narrow", "execution", r"shape \(4, 3\)"),
        ({STATE: np.full(3, 10, np.float32)}, "", "execution", "outside its bounds"),
    ],
)
def test_a_failed_request_is_explained_and_costs_nothing(echo, observation, task, code, reason):
    with robot(echo) as arm:
        with pytest.raises(ProtocolError, match=reason) as caught:
            infer(arm, observation, task=task)
        assert caught.value.code == code
        infer(arm, observe(0))


def test_messages_that_cannot_be_read_are_answered(echo):
    with robot(echo) as arm:
        with pytest.raises(TransportError, match="MessagePack"):
            arm.transport.query(arm._instance_key + "/open", b"\xc1", PATIENCE_S)
        body = {"features": {STATE: np.zeros(3, np.float32)}}
        request = Envelope("observation", arm.instance_id, arm.session_id, 0, "torn", body)
        torn = encode_message(request).replace(b"float32", b"float64")
        arm.transport.publish(arm._key + "/obs", torn)
        assert "size does not match" in decode_message(arm._actions.get(PATIENCE_S)).body["message"]
        question = replace(request, message_type="language_request")
        arm.transport.publish(arm._key + "/language/request", encode_message(question))
        assert decode_message(arm._language.get(PATIENCE_S)).body["code"] == "unsupported"
        infer(arm, observe(0))


def test_an_image_is_not_decoded_if_the_model_takes_nothing_so_large(echo):
    with robot(echo) as arm:
        body = {"features": {STATE: RGBImage(np.zeros((2048, 2048, 3), np.uint8), "jpeg")}}
        request = Envelope("observation", arm.instance_id, arm.session_id, 0, "vast", body)
        arm.transport.publish(arm._key + "/obs", encode_message(request))
        assert "exceed limit" in decode_message(arm._actions.get(PATIENCE_S)).body["message"]
        infer(arm, observe(0))


def test_a_session_expires_only_if_its_robot_never_shows_itself(echo):
    with robot(echo) as arm, connect(echo) as ghost:
        ghost.transport.declare_token = lambda key: None
        admit(ghost)
        wait_for(lambda: len(sessions(echo)) == 1)
        with pytest.raises(ProtocolError, match="has ended"):
            infer(ghost, observe(0))
        infer(arm, observe(0))
        ghost.session_id = ""  # so that it does not try to close what has ended
