"""The chart in a real Kubernetes API server, on a host of its own. There is no node to run Pods."""

import json
from contextlib import ExitStack, suppress

import pytest
import yaml
from deploy_support import CHART, DEPLOY, ENVIRONMENT, TEMPOACT, key_options, run, running
from namespaces import network
from support import wait_for

TOKEN = "for-this-test"
ETCD = "http://127.0.0.1:2379"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A function that runs helm or kubectl."""
    folder = tmp_path_factory.mktemp("kubernetes")
    environment = ENVIRONMENT | {"HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}

    def call(*command, **options):
        return run(*command, env=environment, **options)

    def is_ready():
        with suppress(RuntimeError):
            return call("kubectl", "get", "--raw=/readyz")

    (folder / "tokens.csv").write_text(f"{TOKEN},admin,admin,system:masters\n")
    run("openssl", "genrsa", "-out", folder / "accounts.key", "2048")
    for setting in (
        "set-cluster test --server=https://127.0.0.1:6443 --insecure-skip-tls-verify",
        f"set-credentials admin --token={TOKEN}",
        "set-context test --cluster=test --user=admin --namespace=play",
        "use-context test",
    ):
        call("kubectl", "config", *setting.split())
    with network(1) as [host], host, ExitStack() as stack:
        stack.enter_context(running("etcd", f"--data-dir={folder}/etcd", "--log-level=error"))
        api_server = running(
            "kube-apiserver",
            f"--etcd-servers={ETCD}",
            f"--cert-dir={folder}",
            f"--token-auth-file={folder}/tokens.csv",
            f"--service-account-key-file={folder}/accounts.key",
            f"--service-account-signing-key-file={folder}/accounts.key",
            "--service-account-issuer=https://127.0.0.1:6443",
            "--service-cluster-ip-range=198.51.100.0/24",
            f"--advertise-address={host.ip}",
        )
        stack.enter_context(api_server)
        wait_for(is_ready)
        call("kubectl", "create", "namespace", "play")
        call("kubectl", "create", "serviceaccount", "default")  # a controller's work
        call("kubectl", "label", "namespace/play", "pod-security.kubernetes.io/enforce=restricted")
        yield call


@pytest.fixture(scope="module")
def values(tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys")
    run(TEMPOACT, "keygen", keys)
    return [
        f"--values={DEPLOY}/helm/abot-world.yaml",
        "--set=image=tempoact,hub.ports.web=8000",
        *key_options(keys),
    ]


@pytest.mark.parametrize(
    ("hubs", "count"), [("replicas=1", 12), ("replicas=2,hub.store=postgresql://db/play", 20)]
)
def test_the_api_server_accepts_every_field_and_every_pod(cluster, values, hubs, count):
    rendered = cluster("helm", "template", "play", CHART, *values, f"--set=hub.{hubs}")
    create = ["kubectl", "create", "--dry-run=server", "--validate=strict", "--filename=-"]
    objects = list(yaml.safe_load_all(rendered))
    assert len(cluster(*create, input=rendered).splitlines()) == len(objects) == count

    with pytest.raises(RuntimeError, match="unknown field"):
        cluster(*create, input=rendered.replace("periodSeconds", "periodSecond"))
    for deployment in (each for each in objects if each["kind"] == "Deployment"):
        pod = {"apiVersion": "v1", "kind": "Pod", **deployment["spec"]["template"]}
        pod["metadata"]["name"] = deployment["metadata"]["name"]
        cluster(*create, input=json.dumps(pod))
        del pod["spec"]["securityContext"]
        with pytest.raises(RuntimeError, match="violates PodSecurity"):
            cluster(*create, input=json.dumps(pod))


def test_new_weights_and_going_back_change_only_their_pool(cluster, values):
    def generations():
        found = json.loads(cluster("kubectl", "get", "deployments", "--output=json"))["items"]
        return {each["metadata"]["name"]: each["metadata"]["generation"] for each in found}

    cluster("helm", "install", "play", CHART, *values)
    weights = "--set=pools.world.args={--config=abot-h100-fp8,--set=model_options.weights=v2}"
    cluster("helm", "upgrade", "play", CHART, "--reuse-values", weights)
    assert generations() == {"play-hub": 1, "play-world-workers": 2}
    cluster("helm", "rollback", "play")
    assert generations() == {"play-hub": 1, "play-world-workers": 3}
    cluster("helm", "uninstall", "play")
    assert generations() == {}


def test_turning_autoscaling_on_keeps_the_workers_that_run(cluster, values):
    def replicas_after(*command):
        cluster(*command)
        return int(cluster("kubectl", "get", workers, "--output=jsonpath={.spec.replicas}"))

    workers, upgrade = (
        "deployment/scaled-world-workers",
        ["helm", "upgrade", "scaled", CHART, "--reuse-values"],
    )
    fixed = "--set=pools.world.replicas=4,pools.world.maxReplicas=0"
    assert replicas_after("helm", "install", "scaled", CHART, *values, fixed) == 4
    assert replicas_after(*upgrade, "--set=pools.world.replicas=2,pools.world.maxReplicas=8") == 4
    assert replicas_after(*upgrade, "--set=image=second") == 4
    assert (
        replicas_after("kubectl", "scale", workers, "--replicas=6") == 6
    )  # as the autoscaler does
    assert replicas_after(*upgrade, "--set=image=third") == 6
    assert replicas_after(*upgrade, "--set=image=fourth") == 6
    assert replicas_after("helm", "rollback", "scaled") == 6
    cluster("helm", "uninstall", "scaled")
    assert "scaled-store" in cluster("kubectl", "get", "persistentvolumeclaims")
