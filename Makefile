PYTHON ?= python3
OTHER_PYTHON ?= .venv-3.14/bin/python
BIN := .venv/bin
PROTOC := .venv-proto/bin/python -m grpc_tools.protoc -Irankguard/proto=proto rankguard/proto/control.proto
PEERS := PYTHONPATH=benchmarks .venv-peers/bin/python benchmarks/peers
# The name holds the interpreter's, so that another OTHER_PYTHON gets a new environment.
OTHER_INSTALLED := .venv-other/installed-$(subst /,-,$(OTHER_PYTHON))
STUBS := control_pb2.py control_pb2.pyi control_pb2_grpc.py

.PHONY: demo demo-jax test test-long test-jax test-ci test-python test-torch test-nccl test-hosts test-tools test-slurm test-kubernetes test-gpu test-kills test-ecosystem soak bench bench-parts docs lint proto proto-check

demo: .venv/installed
	$(BIN)/python examples/demo.py $(ARGS)

demo-jax: .venv/installed
	$(BIN)/python examples/demo.py --framework=jax $(ARGS)

test: .venv/installed
	$(BIN)/python -m pytest --numprocesses=2 --dist=worksteal $(ARGS)

test-long: .venv/installed
	$(BIN)/python -m pytest --numprocesses=2 --dist=worksteal -m "long and not jax" $(ARGS)

test-jax: .venv/installed
	$(BIN)/python -m pytest --numprocesses=2 --dist=worksteal -m jax $(ARGS)

test-ci: .venv/installed
	$(BIN)/python -m pytest --numprocesses=2 --dist=worksteal -m "ci and (long or jax)" $(ARGS)

test-python: $(OTHER_INSTALLED)
	.venv-other/bin/python -m pytest tests/common/test_syscalls.py tests/worker/interpreter tests/worker/discovery $(ARGS)

TORCH_TESTS := tests/worker/frameworks/torch tests/faults tests/recovery/test_other_torch.py \
	tests/recovery/test_in_loop.py::test_kills tests/recovery/test_in_loop.py::test_layouts \
	tests/recovery/test_bitwise_identical.py::test_kills[torch] \
	tests/recovery/test_bitwise_identical.py::test_bad_results_sticky_errors_crashes_and_cut_links \
	tests/recovery/test_bitwise_identical.py::test_sub_groups_and_collectives_of_the_script \
	tests/recovery/test_attempt_block.py::test_a_healthy_rank_keeps_its_set_up_and_sees_no_garbage \
	tests/recovery/test_attempt_block.py::test_a_standby_may_get_its_rank_inside_new_group \
	tests/recovery/test_own_groups.py::test_the_function_may_form_and_destroy_its_groups \
	tests/recovery/test_own_groups.py::test_what_needs_peers_before_the_function_is_refused \
	tests/recovery/test_nccl.py::test_a_broken_link_is_a_communication_fault_though_nothing_is_raised \
	tests/recovery/test_nccl.py::test_a_death_while_communicators_are_made_costs_no_other_rank_its_process \
	tests/launcher/test_warm_start.py::test_the_environment_is_that_of_a_fresh_worker

test-torch: .venv-torch-$(TORCH)/installed
	.venv-torch-$(TORCH)/bin/python -m pytest --numprocesses=2 --dist=worksteal -m "not jax" $(TORCH_TESTS) $(ARGS)

SAME_BITS_TESTS := $(addprefix tests/recovery/test_,bitwise_identical.py in_loop.py layouts.py)

test-nccl: .venv/installed
	@command -v g++ >/dev/null || { echo "make test-nccl needs g++"; exit 1; }
	$(BIN)/python -m pytest --numprocesses=2 --dist=worksteal -m "nccl and not long" $(ARGS)
	TEST_NCCL=nccl $(BIN)/python -m pytest --numprocesses=2 --dist=worksteal $(SAME_BITS_TESTS) $(ARGS)

test-hosts: .venv/installed
	@unshare --net nft list tables && command -v ip >/dev/null \
		|| { echo "make test-hosts needs root, iproute2 and nftables"; exit 1; }
	$(BIN)/python -m pytest --numprocesses=2 --dist=worksteal -m hosts $(ARGS)

test-tools: .venv/installed
	@for tool in chromium prometheus promtool; do command -v $$tool >/dev/null \
		|| { echo "make test-tools needs $$tool; Debian's packages are chromium and prometheus"; exit 1; }; done
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile -m tools $(ARGS)

test-slurm: .venv/installed
	@unshare --net nft list tables && command -v ip >/dev/null && command -v slurmctld >/dev/null \
		|| { echo "make test-slurm needs root, iproute2, nftables, slurm-wlm and munge"; exit 1; }
	$(BIN)/python -m pytest -m slurm $(ARGS)

test-kubernetes: .venv/installed
	@unshare --net true && command -v ip >/dev/null && command -v etcd >/dev/null && command -v kube-apiserver >/dev/null \
		|| { echo "make test-kubernetes needs root, iproute2, and conda-forge's etcd, kubernetes-server and kubernetes-client"; exit 1; }
	$(BIN)/python -m pytest -m kubernetes $(ARGS)

# In the environment that is active, since it needs the torch that fits this machine's driver.
test-gpu:
	$(PYTHON) -m pytest -m gpu tests/gpu $(ARGS)

test-kills: .venv/installed
	$(BIN)/python -m pytest -m kills -s $(ARGS)

test-ecosystem: .venv/installed
	$(BIN)/python -m pytest -m ecosystem $(ARGS)

soak: .venv/installed
	$(BIN)/python -m pytest -m soak -s $(ARGS)

bench: .venv-peers/installed
	@unshare --map-root-user --net ip link set lo up \
		|| { echo "make bench needs iproute2, and leave to make user and network namespaces"; exit 1; }
	mkdir -p build
	$(PEERS)/recovery.py --json=build/downtimes.json $(ARGS)
	$(PEERS)/chart.py build/downtimes.json build/downtimes.svg
	$(PEERS)/goodput.py
	$(PEERS)/stages.py

bench-parts: .venv/installed
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/saving.py
	$(BIN)/python benchmarks/fine_tuning_files.py
	$(BIN)/python benchmarks/audits.py
	$(BIN)/python benchmarks/found_state.py
	$(BIN)/python benchmarks/repair.py
	$(BIN)/python benchmarks/host_loss.py
	$(BIN)/python benchmarks/jax_recovery.py
	$(BIN)/python benchmarks/trainer.py
	$(BIN)/python benchmarks/other_trainers.py
	$(BIN)/python benchmarks/other_trainers.py --library=lightning
	$(BIN)/python benchmarks/scale_core.py
	$(BIN)/python benchmarks/scale.py

docs: .venv/installed
	$(BIN)/python -m rankguard.launcher.config.help_page > docs/options.md
	$(BIN)/python -m rankguard.trainer.config.reference_page > docs/trainer-keys.md
	$(BIN)/python docs/state_machines_page.py > docs/state-machines.md

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

proto: .venv-proto/installed
	$(PROTOC) --python_out=. --pyi_out=. --grpc_python_out=.

proto-check: .venv-proto/installed
	mkdir -p build/stubs
	$(PROTOC) --python_out=build/stubs --pyi_out=build/stubs --grpc_python_out=build/stubs
	for stub in $(STUBS); do \
		cmp build/stubs/rankguard/proto/$$stub rankguard/proto/$$stub \
			|| { echo "stale stubs: run make proto"; exit 1; }; \
	done

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet torch==2.13.0 --editable '.[dev]'
	touch $@

.venv-torch-$(TORCH)/installed: pyproject.toml
	@test -n "$(TORCH)" || { echo "make test-torch needs a version: TORCH=2.16"; exit 1; }
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet 'torch==$(TORCH).*' --editable . \
		pytest pytest-timeout pytest-xdist hypothesis safetensors torchdata 'accelerate~=1.16.0' 'lightning~=2.6.6'
	touch $@

$(OTHER_INSTALLED): pyproject.toml | $(filter .venv-3.14/bin/python,$(OTHER_PYTHON))
	$(OTHER_PYTHON) -m venv --clear .venv-other
	.venv-other/bin/python -m pip install --quiet pytest pytest-timeout --editable .
	touch $@

.venv-3.14/bin/python:
	@command -v micromamba >/dev/null \
		|| { echo "make test-python needs micromamba, or an interpreter: OTHER_PYTHON=python3.14"; exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-3.14 --channel conda-forge python=3.14

.venv-peers/installed: pyproject.toml benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --requirement benchmarks/peers/requirements.txt --editable .
	touch $@

# Stubs from the oldest versions that we declare load under every newer one; the reverse is not true.
.venv-proto/installed: Makefile
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/python -m pip install --quiet grpcio-tools==1.62.0 grpcio==1.62.0 protobuf==4.25.1
	touch $@
