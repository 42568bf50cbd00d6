"""The Helm chart. Each of its Pods runs as a process, on a host of its own."""

import base64
import http.client
import re
import shutil
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml
from deploy_support import DEPLOY, ENVIRONMENT, TEMPOACT, Tally, ready_workers, render, run, running
from manual import DOCS
from namespaces import network
from prometheus_client.parser import text_string_to_metric_families
from support import PATIENCE_S, wait_for

import tempoact
from tempoact.config import BUILTIN_FOLDER, load_config, merge, parse_assignment
from tempoact.transport import curve

CONFIG = """
lease_s = 30

[models.arm]
model = "support:Adder"

[models.world]
model = "support:Measurable"
"""
VALUES = {"image": "tempoact", "config": CONFIG, "pools": {"arm": {"maxReplicas": 4}, "world": {}}}
STORE = "postgresql://play:the-password@db/play"
HUB = ("Deployment", "play-hub")
ARM = ("Deployment", "play-arm-workers")
WORLD = ("Deployment", "play-world-workers")


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    run(TEMPOACT, "keygen", folder)
    return folder


def write_secrets(objects, deployment, root):
    """Fill `root` as the Pod's Secret volume, and return where that is mounted."""
    spec = objects[deployment]["spec"]["template"]["spec"]
    [(name, secret)] = [
        (each["name"], each["secret"]) for each in spec["volumes"] if "secret" in each
    ]
    data = objects["Secret", secret["secretName"]]["data"]
    for item in secret.get("items", [{"key": key, "path": key} for key in data]):
        (root / item["path"]).parent.mkdir(parents=True, exist_ok=True)
        (root / item["path"]).write_bytes(base64.b64decode(data[item["key"]]))
    mounts = spec["containers"][0]["volumeMounts"]
    return next(each["mountPath"] for each in mounts if each["name"] == name)


@contextmanager
def pod(objects, deployment, host, services, root):
    """A kubelet's work: it starts the container's command, and waits for its probes."""
    [container] = objects[deployment]["spec"]["template"]["spec"]["containers"]
    mount_path = write_secrets(objects, deployment, root)
    arguments = [
        re.sub(r"(?<=//)play-[\w-]+", lambda name: services[name[0]], each).replace(
            mount_path, str(root)
        )
        for each in container["args"]
    ]
    environment = ENVIRONMENT | read_environment(objects, container, root.parent / "volumes")
    with ExitStack() as stack:
        with host:
            process = stack.enter_context(running(TEMPOACT, *arguments, env=environment))
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            if request := container.get(probe, {}).get("httpGet"):
                port = port_of(container, request["port"])
                wait_for(partial(fetch, host, port, request["path"]))
        yield process


def read_environment(objects, container, volumes):
    """A path on one of its volumes is moved into that folder."""
    environment = {}
    for each in container["env"]:
        if secret := each.get("valueFrom", {}).get("secretKeyRef"):
            value = base64.b64decode(
                objects["Secret", secret["name"]]["data"][secret["key"]]
            ).decode()
        else:
            [mount] = (
                x for x in container["volumeMounts"] if each["value"].startswith(x["mountPath"])
            )
            value = each["value"].replace(mount["mountPath"], str(volumes / mount["name"]))
        environment[each["name"]] = value
    return environment


def port_of(container, name):
    return next(each["containerPort"] for each in container["ports"] if each["name"] == name)


def fetch(host, port, path):
    """The body, if the answer is 200."""
    connection = http.client.HTTPConnection(host.ip, port, timeout=PATIENCE_S)
    try:
        with host:
            connection.request("GET", path)
        response = connection.getresponse()
        return response.status == 200 and response.read().decode()
    except ConnectionError:
        return None
    finally:
        connection.close()


def test_the_charts_own_commands_serve_sessions_through_a_rollout_and_a_new_hub(keys, tmp_path):
    objects = render(keys, VALUES)
    [port] = objects["Service", "play-hub"]["spec"]["ports"]
    with network(5) as (desk, hub_host, *hosts), ExitStack() as stack:
        address = f"tcp://{hub_host.ip}:{port['port']}"

        def start(deployment, host):
            root = tmp_path / host.name
            services = {"play-hub-1": hub_host.ip}
            return stack.enter_context(pod(objects, deployment, host, services, root))

        hub, old_worker, _ = start(HUB, hub_host), start(ARM, hosts[0]), start(WORLD, hosts[1])
        with desk:
            client = stack.enter_context(tempoact.connect(address, key=keys / "operator.key"))
            with pytest.raises(tempoact.Error):
                tempoact.connect(address, insecure=True, timeout=0.5)
        assert client.open(model="world").step({"add": 2}).data["values"][0] == 2
        tally = Tally(client, model="arm")
        tally.take(3)

        [metric] = objects["HorizontalPodAutoscaler", "play-arm-workers"]["spec"]["metrics"]
        [scraped] = objects["Service", metric["object"]["describedObject"]["name"]]["spec"]["ports"]
        wanted = metric["object"]["metric"]
        [demand] = [
            sample.value
            for family in text_string_to_metric_families(
                fetch(hub_host, scraped["port"], "/metrics")
            )
            for sample in family.samples
            if (sample.name, sample.labels) == (wanted["name"], wanted["selector"]["matchLabels"])
        ]
        assert demand > 0

        start(ARM, hosts[2])
        old_worker.terminate()
        tally.take_until(lambda: old_worker.poll() is not None)
        assert old_worker.returncode == 0
        assert not client.status()["counters"].get("worker_failures")

        with client.open(model="world", name="ann") as named:
            named.step({"add": 5})
        epoch = tally.session.epoch
        hub.terminate()
        assert hub.wait(PATIENCE_S) == 0
        start(HUB, hub_host)
        tally.take_until(lambda: tally.session.epoch > epoch)
        ready_workers(client, 2)
        assert client.open(name="ann").step({"add": 1}).data["values"][0] == 6
        assert list((tmp_path / "volumes/store/store").iterdir())


def restarted(before, after):
    return {
        key
        for key in (HUB, ARM, WORLD)
        if before[key]["spec"]["template"] != after[key]["spec"]["template"]
    }


def test_a_change_restarts_only_the_pods_that_read_it(keys):
    before = render(keys, VALUES)
    public = keys / "allowed/client/client.pub"
    for change, expected in {
        "--set=pools.arm.args={--set=model_options.weights=v2}": {ARM},
        "--set=pools.world.image=newer": {WORLD},
        "--set=pools.world.replicas=3": set(),
        f"--set-file=allowed.client.机械臂={public}": {HUB},
        "--set=hub.store=postgresql://db/play": {HUB},
        "--set=image=newer": {HUB, ARM, WORLD},
    }.items():
        assert restarted(before, render(keys, VALUES, change)) == expected, change


def selected(objects, labels):
    """The names of the Deployments whose Pods have these labels."""
    return {
        name
        for (kind, name), each in objects.items()
        if kind == "Deployment"
        and labels.items() <= each["spec"]["template"]["metadata"]["labels"].items()
    }


def container_of(objects, name):
    [container] = objects["Deployment", name]["spec"]["template"]["spec"]["containers"]
    return container


def option(container, name):
    [value] = (each.removeprefix(name) for each in container["args"] if each.startswith(name))
    return value


def test_each_of_several_hubs_has_workers_of_its_own_and_clients_reach_them_all(keys):
    objects = render(keys, VALUES | {"hub": {"replicas": 3, "store": f"\ufeff{STORE}\r\n"}})

    def behind(service):
        return selected(objects, objects["Service", service]["spec"]["selector"])

    suffixes = ("", "-2", "-3")
    assert behind("play-hub") == {f"play-hub{each}" for each in suffixes}
    for suffix in suffixes:
        hub = container_of(objects, f"play-hub{suffix}")
        assert read_environment(objects, hub, None) == {"TEMPOACT_STORE": STORE}
        assert hub["readinessProbe"]["httpGet"]["path"] == "/readyz"
        for pool in ("arm", "world"):
            workers = f"play-{pool}-workers{suffix}"
            service = urlsplit(option(container_of(objects, workers), "--join=")).hostname
            assert behind(service) == {f"play-hub{suffix}"}
            assert objects["Service", service]["spec"]["publishNotReadyAddresses"]
            # Only they may reach their tensor links.
            policy = objects["NetworkPolicy", workers]["spec"]
            [[peer]] = (rule["from"] for rule in policy["ingress"])
            own = objects["Deployment", workers]["spec"]["selector"]
            for selector in (own, policy["podSelector"], peer["podSelector"]):
                assert selected(objects, selector["matchLabels"]) == {workers}
        [metric] = objects["HorizontalPodAutoscaler", f"play-arm-workers{suffix}"]["spec"][
            "metrics"
        ]
        scraped = metric["object"]["describedObject"]["name"]
        assert behind(scraped) == {f"play-hub{suffix}"}
        job = objects["Service", scraped]["metadata"]["labels"]["job"]
        assert f'up{{job="{job}"}} == 0' in (BUILTIN_FOLDER / "monitoring/alerts.yml").read_text()
    assert "PersistentVolumeClaim" not in {kind for kind, _ in objects}
    assert "the-password" not in yaml.safe_dump(list(objects.values()))


def test_a_hub_finds_the_databases_authority_where_the_manual_says(keys, tmp_path):
    certificate = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
    objects = render(keys, VALUES | {"hub": {"store": STORE, "storeCa": certificate}})
    mount_path = write_secrets(objects, HUB, tmp_path)
    [path] = re.findall(r"sslrootcert=([\w/.-]+)", (DOCS / "server.md").read_text("utf-8"))
    assert (tmp_path / Path(path).relative_to(mount_path)).read_text() == certificate


def test_one_hubs_store_is_on_a_claim_that_outlasts_the_release(keys):
    objects = render(keys, VALUES)
    volumes = objects[HUB]["spec"]["template"]["spec"]["volumes"]
    [name] = (x["persistentVolumeClaim"]["claimName"] for x in volumes if x["name"] == "store")
    annotations = objects["PersistentVolumeClaim", name]["metadata"]["annotations"]
    assert annotations == {"helm.sh/resource-policy": "keep"}
    environment = read_environment(objects, container_of(objects, HUB[1]), Path("/volumes"))
    assert environment == {"TEMPOACT_STORE": "/volumes/store/store"}
    own = render(keys, VALUES | {"hub": {"volume": {"emptyDir": {}}}})
    assert {"name": "store", "emptyDir": {}} in own[HUB]["spec"]["template"]["spec"]["volumes"]
    assert ("PersistentVolumeClaim", name) not in own


@pytest.mark.parametrize(
    ("config", "pools", "waits_s"),
    [
        ('model = "a:B"', {"default": {}}, {"default": 2400}),
        (CONFIG, {"arm": {"startupSeconds": 60}, "world": {}}, {"arm": 660, "world": 2400}),
        (CONFIG + "recovery_timeout_s = 9", VALUES["pools"], {"arm": 2400, "world": 9}),
    ],
)
def test_sessions_outlast_a_workers_start_and_only_the_metrics_are_open(
    keys, tmp_path, config, pools, waits_s
):
    objects = render(keys, VALUES | {"config": config, "pools": pools})
    (tmp_path / "hub.toml").write_text(config)
    overrides = {}
    for each in container_of(objects, HUB[1])["args"]:
        if each.startswith("--set="):
            overrides = merge(overrides, parse_assignment(each.removeprefix("--set=")))
    served = load_config(tmp_path / "hub.toml", overrides)
    assert {name: pool.recovery_timeout_s for name, pool in served.pools().items()} == waits_s
    assert served.trusted_network and "--insecure" not in container_of(objects, HUB[1])["args"]
    for name in pools:
        container = container_of(objects, workers := f"play-{name}-workers")
        start_s = (
            container["startupProbe"]["failureThreshold"]
            * container["startupProbe"]["periodSeconds"]
        )
        pod_spec = objects["Deployment", workers]["spec"]["template"]["spec"]
        assert (
            start_s < int(option(container, "--grace=")) < pod_spec["terminationGracePeriodSeconds"]
        )


def test_files_saved_on_windows_make_the_same_release(keys, tmp_path):
    copy = shutil.copytree(keys, tmp_path / "keys")
    (copy / "hub.toml").write_text(CONFIG)
    for path in filter(lambda each: each.is_file(), copy.rglob("*")):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    objects = render(copy, VALUES, f"--set-file=config={copy / 'hub.toml'}")
    write_secrets(objects, HUB, root := tmp_path / "pod")
    assert load_config(root / "hub.toml").pools().keys() == {"arm", "world"}
    assert curve.read_keys(root / "keys/hub.key") == curve.read_keys(keys / "hub.key")
    assert curve.read_allow_list(root / "keys") == curve.read_allow_list(keys)


def test_the_example_values_hold_a_valid_config(keys, tmp_path):
    values = yaml.safe_load((DEPLOY / "helm/abot-world.yaml").read_text())
    objects = render(keys, values | {"image": "tempoact"})
    (tmp_path / "hub.toml").write_text(values["config"])
    assert load_config(tmp_path / "hub.toml").pools().keys() == {"world"}
    [container] = objects[WORLD]["spec"]["template"]["spec"]["containers"]
    assert load_config(container["args"][-1]).device == "cuda"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": ""}, "set image"),
        ({"config": ""}, "set config"),
        ({"config": "model = demo"}, "config is not TOML"),
        ({"config": 'model = "a:B"'}, "each of the config's models: default"),
        ({"config": CONFIG + "workers = 2"}, "use pools.world.replicas"),
        ({"config": "max_workers = 2\n" + CONFIG}, "use a pool's maxReplicas"),
        ({"config": '[models.My_Arm]\nmodel = "a:B"', "pools": {"My_Arm": {}}}, "lower-case"),
        ({"config": CONFIG + '[openpi]\nbind = "0.0.0.0:8000"'}, "openpi. is plain text"),
        ({"hub": {"replicas": 2}}, "several hubs must share a store"),
        ({"hub": {"replicas": 2, "store": "/mnt/shared"}}, "must start with postgresql://"),
        ({"hub": {"replicas": 0}}, "whole number from 1"),
        ({"config": 'store = "sessions"' + CONFIG}, "as hub.store, and not in config"),
        ({"pools": {"arm": {}}}, "each of the config's models: arm, world"),
        ({"pools": {"arm": {"replica": 2}, "world": {}}}, 'unknown key "replica"'),
        ({"allowed": {"admin": {}}}, 'unknown role "admin"'),
        ({"allowed": {"client": {"arm": "arm.pub"}}}, "allowed.client.arm must be the 40"),
    ],
)
def test_a_mistake_in_the_values_is_named(keys, change, message):
    with pytest.raises(RuntimeError, match=message):
        render(keys, VALUES | change)


def test_a_public_key_in_place_of_a_key_file_is_named(keys):
    with pytest.raises(RuntimeError, match=r"--set-file keys\.worker=keys/worker\.key"):
        render(keys, VALUES, f"--set-file=keys.worker={keys / 'allowed/worker/worker.pub'}")
