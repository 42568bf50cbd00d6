# Every target builds the environment that it needs. The locked versions need Python 3.11 to 3.14.
PYTHON ?= python3
GOLDEN ?= ../shared/abot-world/golden
TRACE ?= bench/traces/mixed-peak16.csv
RUNS ?= 2000
WEIGHTS ?=
VERSION ?= 0
STEPS ?=
OPTIONS ?=
PARTS ?=
WHEELS ?= wheels
FOR_PYTHON ?=
FOR_PLATFORM ?=
HOST_HAS ?= torch transformers numpy matplotlib

BIN := .venv/bin
# -P keeps this folder off sys.path, where kernels/ would hide a package that transformers needs.
RUN := $(BIN)/python -P -m
SERVER := .venv/.server
ABOT := .venv/.abot
DEV := .venv/.dev
OPENPI := .venv-openpi/.installed
PEERS := .venv-peers/.installed
INTEGRATIONS := .venv-integrations/.installed
KUBERNETES := .venv-kubernetes/bin/kube-apiserver
WITH_WHEELS := -P bench/checks/gpu/wheels.py "$(WHEELS)"
# Given wheels, the GPU check runs on the host's own Python, which has its torch.
OFFLINE := $(shell test -d "$(WHEELS)" && echo yes)
# Quotes each part of a list that colons divide.
parts = "$(subst :," ",$(1))"
# A golden folder that was named must exist. The usual ones need not.
GOLDENS := $(if $(filter file,$(origin GOLDEN)),$(wildcard $(GOLDEN) ../shared/dreamx/golden),$(if $(GOLDEN),$(call parts,$(GOLDEN))))

BENCHMARKS := $(addprefix bench-,control fleet kernels link peers record recovery scale store \
	vectors video web wide)
# The script of bench/speed/ whose name begins as a benchmark's does.
script = tempoact.bench.speed.$(basename $(notdir $(wildcard bench/speed/$(1:s=)*)))

.PHONY: demo play test test-integrations lint docs parity chaos check-install bench figures \
	$(BENCHMARKS) bench-latency soak kills gpu-check gpu-count gpu-wheels train-demo lock

demo: $(SERVER)
	$(BIN)/tempoact demo --picture out/demo.gif

play: $(SERVER)
	$(BIN)/tempoact serve demo --bind 'tcp://127.0.0.1:*' --web

# Tests wait for a third of their time. Torch's idle threads would spin on the others' cores.
test: $(DEV) $(OPENPI)
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 3 --dist loadfile

test-integrations: $(INTEGRATIONS) $(KUBERNETES)
	command -v slurmctld || apt-get install --yes --no-install-recommends slurmctld slurmd slurm-client
	PATH="$(CURDIR)/.venv-kubernetes/bin:$$PATH" .venv-integrations/bin/pytest tests/integrations

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p tempoact
	$(BIN)/mypy training
	$(BIN)/lint-imports --no-cache --no-logo

docs: $(DEV)
	$(BIN)/mkdocs build --strict --quiet

parity: $(SERVER)
	$(RUN) tempoact.bench.checks.parity "$(GOLDEN)"

chaos: $(DEV)
	$(RUN) tempoact.sim.chaos --runs $(RUNS)

check-install: $(DEV)
	tests/check_install.sh

bench: $(SERVER)
	$(BIN)/tempoact bench "$(TRACE)" --config h100-published --clock sim --policy all --quiet \
		--out out/bench
	$(BIN)/tempoact bench "$(TRACE)" --config h100-adaptive --clock sim --adaptive --quiet \
		--out out/bench/adaptive
	$(BIN)/tempoact bench bench/traces/short-peak8.csv --config demo --clock real --adaptive --quiet \
		--out out/bench/real
	$(BIN)/tempoact report --out out/bench/report.html \
		$(addprefix out/bench/,fifo reference rebalanced latency throughput adaptive real)

figures: $(DEV) $(PEERS)
	$(RUN) tempoact.bench.speed.figures $(PARTS)

$(BENCHMARKS): bench-%: $(DEV)
	$(RUN) $(call script,$*) $(OPTIONS)

bench-peers: $(PEERS)

# A missed target fails it, but only after the others have been measured.
bench-latency:
	$(MAKE) --keep-going bench-control bench-peers

soak: $(SERVER)
	$(RUN) tempoact.bench.checks.soak --out out

kills: $(DEV)
	$(RUN) tempoact.bench.checks.kills --out out $(OPTIONS)

gpu-count: $(DEV)
	$(RUN) tempoact.bench.checks.gpu.gpu_count --out out/gpu-count.json

gpu-check: $(if $(OFFLINE),,$(ABOT))
	$(if $(OFFLINE),$(PYTHON) $(WITH_WHEELS) run,$(RUN)) tempoact.bench.checks.gpu.gpu_check $(GOLDENS) \
		--out out/gpu $(if $(STEPS),--only $(STEPS)) $(OPTIONS) \
		$(if $(WEIGHTS),--weights $(call parts,$(WEIGHTS)) --version "$(VERSION)")

gpu-wheels: | $(BIN)/python
	$(BIN)/python $(WITH_WHEELS) gather --python "$(FOR_PYTHON)" --platform "$(FOR_PLATFORM)" \
		--host-has $(HOST_HAS)

train-demo: $(SERVER)
	$(BIN)/python training/train_demo.py

lock: $(DEV)
	{ head -1 constraints.txt; $(BIN)/pip freeze --exclude-editable | sed 's/+.*//'; } > .venv/lock
	mv .venv/lock constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(SERVER): pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[server]'
	touch $@

$(ABOT): pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[abot]'
	touch $(SERVER) $@

$(DEV): pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $(SERVER) $(ABOT) $@

# openpi's client asks for NumPy 1, so the test that drives it gives it an environment of its own.
$(OPENPI): tests/requirements-openpi.txt
	$(PYTHON) -m venv .venv-openpi
	.venv-openpi/bin/pip install --quiet --no-deps --requirement $<
	touch $@

$(PEERS): bench/speed/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --no-deps --requirement $<
	touch $@

# LeRobot needs Python 3.12 and torchvision, which only conda-forge builds for the CPU alone.
.venv-integrations/bin/python:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.venv-integrations" --override-channels \
		--channel conda-forge python=3.12 pip 'pytorch=2.13=cpu*' 'torchvision=*=cpu*'

$(INTEGRATIONS): pyproject.toml tests/integrations/requirements.txt | .venv-integrations/bin/python
	.venv-integrations/bin/pip install --quiet --requirement tests/integrations/requirements.txt \
		--editable '.[lerobot,record]'
	touch $@

$(KUBERNETES):
	micromamba create --yes --quiet --prefix "$(CURDIR)/.venv-kubernetes" --override-channels \
		--channel conda-forge kubernetes-server=1.34 kubernetes-client=1.34 kubernetes-helm=4 etcd
