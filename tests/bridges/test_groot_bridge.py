import json
from contextlib import ExitStack

import msgpack
import numpy as np
import pytest
import zmq
from robot_fixtures import (
    HORIZON,
    PATIENCE_S,
    Odometer,
    msgpack_numpy,
    npy,
    status,
    unpack,
    wait_for_sessions,
)
from support import wait_for

import tempoact
from tempoact.sdk.remote import RemoteSession

PONG = {"status": "ok", "message": "Server is running"}
TASK = "annotation.human.action.task_description"


class Robot:
    """A plain REQ socket, as GR00T's clients are."""

    def __init__(self, context, address, dialect, kind):
        self.dialect = dialect
        self.socket = context.socket(kind)
        self.socket.linger, self.socket.rcvtimeo = 0, 1000 * PATIENCE_S
        self.monitor = self.socket.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_DISCONNECTED
        )
        self.socket.connect(address)

    def send(self, endpoint, data=None, **more):
        request = {"endpoint": endpoint, **({} if data is None else {"data": data}), **more}
        self.socket.send(msgpack.packb(request, default=self.dialect))

    def receive(self):
        return unpack(self.socket.recv(), self.dialect)

    def call(self, endpoint, data=None, **more):
        self.send(endpoint, data, **more)
        return self.receive()

    def act(self, observation, options=None):
        return self.call("get_action", {"observation": observation, "options": options})

    def move(self, *distances, options=None):
        """Step one environment for each distance, and return their totals."""
        action, _ = self.act(nested(*distances), options)
        return action["actions"][:, 0, 0].tolist()


class Lab:
    def __init__(self, cleanup, log):
        self.log = log
        self.model = Odometer()
        self._cleanup = cleanup
        self._context = zmq.Context()
        self._robots = []
        cleanup.callback(self._context.destroy, linger=0)

    def serve(self, groot=(), **overrides):
        table = {"bind": "127.0.0.1:0", **dict(groot)}
        self.runtime = tempoact.serve(model=self.model, groot=table, **overrides)
        self._cleanup.enter_context(self.runtime)
        self._cleanup.callback(self.model.may_step.set)

    def robot(self, dialect=msgpack_numpy, kind=zmq.REQ):
        self._robots.append(Robot(self._context, self.runtime.addresses["groot"], dialect, kind))
        return self._robots[-1]


@pytest.fixture
def lab(caplog):
    caplog.set_level("INFO", "tempoact.bridges")
    with ExitStack() as cleanup:
        yield Lab(cleanup, caplog)


def nested(*distances):
    count = len(distances)
    return {
        "video": {"front": np.zeros((count, 1, 8, 8, 3), np.uint8)},
        "state": {"arm": np.array(distances, np.float32).reshape(count, 1, 1)},
        "language": {"task": [[f"task {row}"] for row in range(count)]},
    }


def flat(distance):
    return {
        "video.front": np.zeros((1, 8, 8, 3), np.uint8),
        "state.arm": np.full((1, 1), distance, np.float64),
        TASK: np.array(["wipe the table"]),
    }


def test_generation_a_is_refused_unread(lab):
    lab.serve()
    robot = lab.robot()
    robot.socket.send(b"PK\x03\x04" + bytes(64))
    assert robot.socket.recv() == b"ERROR"
    robot.socket.send(bytes.fromhex("81a8656e64706f696e74a470696e67"))
    assert robot.receive() == PONG


def test_generation_b_sends_a_flat_observation_and_gets_a_bare_action(lab):
    lab.serve()
    robot = lab.robot(npy)
    robot.call("get_action", flat(2))
    robot.socket.send(msgpack.packb({"data": flat(3)}, default=npy))  # the default endpoint
    action = robot.receive()
    assert list(action) == ["actions"]
    assert action["actions"].tolist() == [[5, 5]] * HORIZON
    assert lab.model.seen[0][TASK] == ["wipe the table"]
    assert lab.model.seen[0]["video.front"].shape == (1, 8, 8, 3)


@pytest.mark.parametrize("dialect", [npy, msgpack_numpy], ids=["C", "D and E"])
def test_later_generations_get_an_action_and_info_in_their_own_dialect(lab, dialect):
    lab.serve()
    action, info = lab.robot(dialect).act(nested(2))
    assert (action["actions"].shape, action["actions"].dtype) == ((1, HORIZON, 2), np.float32)
    assert info == {"total": [2]}
    (seen,) = lab.model.seen
    assert seen["video"]["front"].shape == (1, 8, 8, 3)
    assert seen["language"] == {"task": ["task 0"]}


@pytest.mark.parametrize(("generation", "dialect"), [("C", npy), ("D", msgpack_numpy)])
def test_a_request_without_arrays_is_answered_in_the_configured_dialect(lab, generation, dialect):
    lab.serve({"generation": generation})
    action, _ = lab.robot(dialect).act({"state": [1.0, 2.0]})
    assert action["actions"].tolist() == [[3, 3]] * HORIZON


def test_each_environment_of_a_batch_has_its_own_state(lab):
    lab.serve()
    robot = lab.robot()
    assert robot.move(1, 10, 100) == [1, 10, 100]
    assert robot.move(1, 10, 100) == [2, 20, 200]
    assert sorted(seed for _, seed in lab.model.opened) == [0, 1, 2]
    assert robot.move(5, 6) == [5, 6]  # another batch size is another episode
    wait_for_sessions(lab.runtime, 2)


def test_the_simulation_wrappers_flat_batch_is_split_too(lab):
    lab.serve()
    observation = {"state.arm": nested(1, 2)["state"]["arm"], TASK: ["left", "right"]}
    action, _ = lab.robot().act(observation | {"gain": np.float32(0.5)})
    assert action["actions"][:, 0, 0].tolist() == [1, 2]
    seen = {each[TASK]: (each["state.arm"].item(), each["gain"]) for each in lab.model.seen}
    assert seen == {"left": (1, 0.5), "right": (2, 0.5)}


def test_robots_share_a_batch_but_no_state_and_pings_pass_meanwhile(lab):
    lab.serve()
    robots = [lab.robot(dialect) for dialect in (npy, msgpack_numpy) * 2]
    for robot in robots:
        robot.move(100)
    lab.model.may_step.clear()
    for number, robot in enumerate(robots):
        robot.send("get_action", {"observation": nested(number)})
    wait_for(lambda: len(lab.model.seen) > 4)
    wait_for(lambda: len(lab.model.seen) + status(lab.runtime)["workers"][0]["waiting"] >= 8)
    assert lab.robot().call("ping") == PONG
    lab.model.may_step.set()
    assert [robot.receive()[1]["total"] for robot in robots] == [[100], [101], [102], [103]]
    wait_for(lambda: status(lab.runtime)["workers"][0]["batch_sizes"].keys() - {"1"})


def test_reset_and_kill_end_only_the_callers_episode(lab):
    lab.serve({"init": {"start": 1000, "arm": "left"}})
    robot, other = lab.robot(), lab.robot()
    assert (robot.move(1), other.move(1)) == ([1001], [1001])
    assert robot.call("reset", {"options": {"start": 50}}) == {}
    assert robot.move(1) == [51]
    assert lab.model.opened[-1] == ({"start": 50, "arm": "left"}, 0)
    assert robot.call("kill") is None
    assert (robot.move(1), other.move(1)) == ([1001], [1002])


def test_a_session_ends_with_its_connection_unless_it_has_an_id(lab):
    lab.serve()
    named, nameless = lab.robot(), lab.robot()
    named.move(1, options={"session_id": "arm-7", "speed": 2})
    assert lab.model.seen[0]["options"] == {"speed": 2}
    nameless.move(1)
    named.socket.close()
    nameless.socket.close()
    wait_for_sessions(lab.runtime, 1)
    again = lab.robot()
    assert again.move(1, options={"session_id": "arm-7"}) == [2]
    assert again.move(1) == [3]
    again.call("reset", {"options": None})
    assert again.move(1) == [1]


def test_a_robot_that_timed_out_finds_its_abandoned_step_applied_once(lab):
    lab.serve()
    lab.model.may_step.clear()
    request = {"observation": nested(1), "options": {"session_id": "arm-7"}}
    first, second = lab.robot(), lab.robot()
    first.send("get_action", request)
    assert lab.model.stepping.wait(PATIENCE_S)
    first.socket.close()
    second.send("get_action", request)
    lab.model.may_step.set()
    assert second.receive()[1] == {"total": [2]}


def after_expiry(lab, robot):
    wait_for_sessions(lab.runtime, 0)
    return robot.act(nested(1))["error"]


@pytest.mark.parametrize("name", [{}, {"session_id": "arm-7"}])
def test_a_robot_hears_that_its_session_expired_and_keeps_its_task(lab, name):
    lab.serve({"expire_s": 0.1})
    robot = lab.robot()
    robot.call("reset", {"options": {"start": 50, **name}})
    assert robot.move(1) == [51]
    assert "expired after 0.1 s" in after_expiry(lab, robot)
    assert robot.move(1) == [51]
    wait_for_sessions(lab.runtime, 0)
    robot.call("reset", {"options": None})  # it begins afresh by its own wish
    assert robot.move(1) == [1]


def test_a_task_that_is_too_large_to_keep_must_be_given_again(lab):
    lab.serve({"expire_s": 0.1})
    robot = lab.robot()
    robot.call("reset", {"options": {"start": 50, "goal": np.zeros(5000)}})
    wait_for(lambda: "error" in robot.act(nested(1)) or after_expiry(lab, robot))
    for _ in range(2):
        assert "reset it with its options again" in after_expiry(lab, robot)
    robot.call("reset", {"options": {"start": 50}})
    assert robot.move(1) == [51]


def test_a_task_follows_a_robot_that_gives_its_id_late(lab):
    lab.serve()
    first, second, name = lab.robot(), lab.robot(), {"session_id": "arm-7"}
    first.call("reset", {"options": {"start": 50}})
    assert (first.move(1), first.move(1, options=name)) == ([51], [52])
    second.call("reset", {"options": {"start": 70}})
    assert second.move(1, options=name) == [71]


def test_a_nameless_robot_that_timed_out_hears_that_its_task_is_gone(lab):
    lab.serve()
    first = lab.robot()
    first.call("reset", {"options": {"start": 50}})
    lab.model.may_step.clear()
    first.send("get_action", {"observation": nested(1)})
    assert lab.model.stepping.wait(PATIENCE_S)
    leave(lab, first)
    lab.model.may_step.set()
    again = lab.robot()
    assert "reset again, and send a session_id" in again.act(nested(1))["error"]
    again.call("reset", {"options": {"start": 50}})
    assert (again.move(1), lab.robot().move(1)) == ([51], [1])


@pytest.mark.parametrize("options", [{"start": 50}, {"session_id": "arm-7"}])
def test_a_robot_whose_idle_link_broke_hears_it_unless_it_had_said_goodbye(lab, options):
    lab.serve()
    first, second = lab.robot(), lab.robot()
    for robot in (first, second):
        robot.call("reset", {"options": options})
        robot.move(1)
    first.call("kill")
    leave(lab, first)
    assert lab.robot().move(1) == [1]
    leave(lab, second)
    assert "has lost its connection" in lab.robot().act(nested(1))["error"]


def leave(lab, robot):
    count = lab.log.text.count("hung up")
    robot.socket.close()
    wait_for(lambda: lab.log.text.count("hung up") > count)


def go_back(monkeypatch, index, reset="reopen"):
    """Have the client report a recovery before the chunk of this index."""
    take_chunk = RemoteSession.take_chunk

    def take(session, message):
        session._reset = reset if message.index == index else None
        return take_chunk(session, message)

    monkeypatch.setattr(RemoteSession, "take_chunk", take)


@pytest.mark.parametrize("reset", ["reopen", "snapshot", "rebuilt"])
def test_a_batch_hears_once_that_its_states_went_back(lab, monkeypatch, reset):
    go_back(monkeypatch, 1, reset)
    lab.serve()
    robot = lab.robot()
    robot.move(1, 1)
    assert "the policy's state" in robot.act(nested(1, 1))["error"]
    assert robot.move(1, 1) == [3, 3]


def test_a_stateless_policy_only_mentions_a_recovery(lab, monkeypatch):
    go_back(monkeypatch, 1)
    lab.serve({"stateless": True})
    robot = lab.robot()
    infos = [robot.act(nested(1))[1] for _ in range(3)]
    assert [info.get("reset") for info in infos] == [None, ["reopen"], None]


def test_a_robot_that_stopped_waiting_still_hears_that_its_state_went_back(lab, monkeypatch):
    go_back(monkeypatch, 1)
    lab.serve()
    first, name = lab.robot(), {"session_id": "arm-7"}
    first.move(1, options=name)
    lab.model.may_step.clear()
    first.send("get_action", {"observation": nested(1)})
    wait_for(lambda: len(lab.model.seen) == 2)
    leave(lab, first)
    lab.model.may_step.set()
    again = lab.robot()
    assert "has begun afresh" in again.act(nested(1), name)["error"]
    assert again.move(1) == [3]


def test_a_robot_hears_of_a_recovery_that_outlasted_the_bridges_timeout(lab, monkeypatch):
    go_back(monkeypatch, 0)
    lab.serve({"timeout_s": 0.2})
    robot = lab.robot()
    lab.model.may_step.clear()
    wait_for(lambda: "[timeout]" in robot.act(nested(1))["error"] and lab.model.seen)
    lab.model.may_step.set()
    error = wait_for(lambda: "[timeout]" not in (error := robot.act(nested(1))["error"]) and error)
    assert "has begun afresh" in error


def test_a_model_that_ends_its_stream_ends_the_episode(lab):
    lab.serve()
    robot = lab.robot()
    assert robot.act(nested(1) | {"trick": "final"})[1] == {"total": [1]}
    assert robot.move(5) == [5]


def test_the_token_guards_every_endpoint_before_any_array_is_read(lab):
    lab.serve({"token": "sésame"})
    robot = lab.robot()
    broken = {"state": {b"nd": True, b"kind": b"O"}}
    for endpoint in ("ping", "kill", "reset", "get_action", "get_modality_config", "other"):
        for token in ({}, {"api_token": "sesame"}, {"api_token": 7}):
            reply = robot.call(endpoint, broken, **token)
            assert reply == {"error": "Unauthorized: Invalid API token"}
    assert "is refused" in robot.call("get_action", broken, api_token="sésame")["error"]
    assert robot.call("ping", api_token="sésame") == PONG


def test_the_modality_config_suits_each_generation(lab):
    basic = {"delta_indices": [0, 1], "modality_keys": ["arm"]}
    joints = {"rep": "RELATIVE", "type": "NON_EEF", "format": "DEFAULT", "state_key": "arm"}
    full = basic | {"action_configs": [joints]}
    lab.serve({"modalities": {"action": full}})
    assert lab.robot().call("get_modality_config") == {
        "action": {"__ModalityConfig_class__": True, "__ModalityConfig__": True, "as_json": full}
    }
    lab.serve({"modalities": {"action": full}, "generation": "B"})
    envelope = lab.robot().call("get_modality_config")["action"]
    assert envelope["__ModalityConfig_class__"]
    assert json.loads(envelope["as_json"]) == basic


def test_a_bad_request_gets_its_reason_and_leaves_the_state_alone(lab):
    lab.serve(max_message_bytes=100_000)
    robot = lab.robot()
    robot.move(1, 2)
    arms = nested(1, 2)
    for observation, options, reason in [
        (nested(1, np.nan), None, "['state']['arm'] has a NaN or infinite value"),
        (arms | {"state": {}}, None, "the arm's state is missing"),
        (arms | {"language": {"task": [["one"]]}}, None, "'language.task' has 1 rows"),
        (nested(), None, "1 to 64 environments, not 0"),
        ({"state": np.zeros((2**40, 0, 0))}, None, "1 to 64 environments"),
        (arms | {"depth": np.zeros((2, 9000))}, None, "the limit is 100000 [too_large]"),
        (arms, {"session_id": 7}, "session_id must be text"),
        (arms, [1], "'options' must be a map"),
    ]:
        assert reason in robot.act(observation, options)["error"]
    assert "'option' is not an argument" in robot.call("reset", {"option": None})["error"]
    assert robot.call("get_metadata") == {}
    assert robot.call("dance") == {"error": "Unknown endpoint: dance"}
    for junk in (b"", b"\xc1", b"\x80\x04N.", b"\x01"):
        robot.socket.send(junk)
        assert "[bad_message]" in robot.receive()["error"]
    assert len(lab.model.seen) == 2
    assert robot.move(1, 2) == [2, 4]


def test_what_a_batch_shares_counts_once_for_each_environment(lab):
    lab.serve(max_message_bytes=100_000)
    robot, many = lab.robot(), nested(*[1] * 64)
    for observation, options, reason in [
        (many | {"note": bytes(5000)}, None, "over 200000 bytes"),
        (many, {"mask": np.zeros(5000, np.uint8)}, "over 200000 bytes"),
        (many, {"nothing": [[]] * 2000}, "over 65536 values"),
    ]:
        assert f"{reason} [too_large]" in robot.act(observation, options)["error"]
    assert lab.model.opened == []
    assert robot.act(nested(1, 2) | {"note": bytes(5000)})[1] == {"total": [1, 2]}


def test_an_output_that_would_mislead_a_robot_is_an_error(lab):
    lab.serve()
    assert "['actions'] has a NaN" in lab.robot().act(nested(1) | {"trick": "nan"})["error"]
    assert "actions differ" in lab.robot().act(nested(1, 2) | {"trick": "short"})["error"]
    reply = lab.robot().call("get_action", flat(1) | {"trick": "error"})
    assert "[model_error]" in reply["error"]


@pytest.mark.parametrize("name", [{}, {"session_id": "arm-7"}])
def test_a_robots_actions_keep_their_shape_through_its_resets(lab, name):
    lab.serve()
    robot = lab.robot()
    robot.move(1, options=name)
    for _ in range(2):
        for trick in ("narrow", "error"):
            assert "now have the shapes" in robot.act(nested(1) | {"trick": trick})["error"]
        robot.call("reset", {"options": None})
    assert robot.move(1) == [1]
    action, _ = lab.robot().act(nested(1) | {"trick": "narrow"})
    assert action["actions"].shape == (1, HORIZON, 1)


@pytest.mark.parametrize(
    "bounds", [(-np.inf, 5), [[0, 0], [np.inf, 5]], {"actions": (np.zeros(2), np.full(2, 5))}]
)
def test_no_environment_gets_an_action_outside_the_bounds(lab, bounds):
    lab.serve({"bounds": bounds})
    robot = lab.robot()
    assert robot.move(1, 5) == [1, 5]
    assert "outside its bounds" in robot.act(nested(1, 1))["error"]


def test_bounds_that_would_guard_nothing_are_refused(lab):
    with pytest.raises(tempoact.Error, match=r"\[groot\]: bounds must have no NaN"):
        lab.serve({"bounds": (1, 0)})
    lab.serve({"bounds": {"arm": (0, 1)}})
    assert "is for 'arm'" in lab.robot().act(nested(1))["error"]


def test_a_quaternion_that_the_model_declares_is_checked(lab):
    lab.model.actions = "quaternion"
    lab.serve()
    robot = lab.robot()
    assert robot.act(nested(0.5) | {"trick": "wide"})[1] == {"total": [0.5]}
    assert "quaternion of length 0" in robot.act(nested(-0.5) | {"trick": "wide"})["error"]


def test_a_batch_that_does_not_fit_takes_no_sessions(lab):
    lab.serve(max_sessions=3)
    first, second = lab.robot(), lab.robot()
    first.move(1, 1)
    assert "[at_capacity]" in second.act(nested(1, 1))["error"]
    assert second.move(7) == [7]


def test_ids_without_sessions_are_bounded_too(lab):
    lab.serve(max_sessions=2)
    robot = lab.robot()
    replies = [robot.call("reset", {"options": {"session_id": id, "start": 1}}) for id in "abc"]
    assert replies[:2] == [{}, {}]
    assert "[at_capacity]" in replies[2]["error"]


def test_a_stuck_model_is_a_timeout(lab):
    lab.serve({"timeout_s": 0.2})
    lab.model.may_step.clear()
    assert "[timeout]" in lab.robot().act(nested(1))["error"]


def test_a_connection_has_one_request_in_flight(lab):
    lab.serve()
    lab.model.may_step.clear()
    dealer = lab.robot(kind=zmq.DEALER).socket
    request = msgpack.packb({"data": flat(1)}, default=npy)
    dealer.send(request)  # without an envelope, which REP would ignore too
    dealer.send_multipart([b"first", b"", request])
    dealer.send_multipart([b"second", b"", request])
    tag, _, reply = dealer.recv_multipart()
    assert (tag, b"[busy]" in reply) == (b"second", True)
    lab.model.may_step.set()
    tag, _, reply = dealer.recv_multipart()
    assert (tag, unpack(reply, npy)["actions"][0, 0]) == (b"first", 1)


def test_robots_that_share_a_session_behind_a_broker_are_reported(lab, caplog):
    lab.serve()
    broker = lab.robot(kind=zmq.DEALER).socket
    for robot, warnings in [
        (b"one", 0),
        (b"one", 0),
        (b"two", 0),
        (b"one", 1),
        (b"two", 1),
        (b"one", 1),
    ]:
        broker.send_multipart([robot, b"", msgpack.packb({"data": flat(1)}, default=npy)])
        broker.recv_multipart()
        assert caplog.text.count("take turns in one session") == warnings


def test_surplus_connections_and_huge_frames_cost_only_their_sender(lab):
    lab.serve({"max_connections": 2}, max_message_bytes=10_000)
    robot, greedy = lab.robot(), lab.robot()
    assert (robot.move(1), greedy.move(1)) == ([1], [1])
    assert lab.robot().monitor.poll(1000 * PATIENCE_S)
    greedy.socket.send(bytes(3_000_000))
    assert "[too_large]" in greedy.receive()["error"]
    assert (robot.move(1), greedy.move(1)) == ([2], [2])


def test_a_frame_too_large_to_answer_is_logged(lab, monkeypatch, caplog):
    monkeypatch.setattr("tempoact.bridges.groot._ANSWERED_BYTES", 0)
    caplog.set_level("INFO", "tempoact.bridges")
    lab.serve(max_message_bytes=10_000)
    lab.robot().socket.send(bytes(30_000))
    wait_for(lambda: "a frame of over 20000 bytes" in caplog.text)


@pytest.mark.parametrize("name", ["depth", "sensors.depth"])
def test_named_keys_may_hold_nan_and_infinity(lab, name):
    lab.serve({"allow_nonfinite": [name]})
    robot, holes = lab.robot(), np.array([[np.nan, np.inf]])
    assert robot.act(nested(1) | {"sensors": {"depth": {"wrist": holes}}})[1] == {"total": [1]}
    np.testing.assert_equal(lab.model.seen[0]["sensors"]["depth"]["wrist"], holes[0])
    assert "['lidar'] has a NaN" in robot.act(nested(1) | {"lidar": holes})["error"]
