# WRAP is put before every command that starts Ray, for example to run it in a network namespace.
WRAP ?=
PYTHON ?= python3
PYTEST_ARGS ?=
GPU_CHECK_ARGS ?=
BENCHMARKS ?= epochs labor_accuracy user_models convolutions planned_memory sampling \
	launches accounting whole_graph hybrid partitioning tables controller sharing
BIN := .venv/bin
# Under .bundle/run, Ray is on PYTHONPATH and the machine's own Python has the rest, so nothing is installed.
IN_BUNDLE := $(wildcard $(addsuffix /ray/__init__.py,$(subst :, ,$(PYTHONPATH))))
PACK := ../shared/bin/offline-bundle

.PHONY: install demo test test-slow test-all gpu-check gpu-bundle bench bench-scale bench-memory bench-recovery bench-start
.PHONY: bench-links bench-serving packages text-model soak lint format

install: .venv/precompiled

# All that `lint` needs, so that it can run while the kernels are compiled on one core.
packages: .venv/installed

# Unlike pip, compileall uses every core. Some packages hold files for a later Python, which it cannot compile.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q raygnn tests/support
	$(BIN)/python -m compileall -qq -j 0 -x /tests/ .venv/lib || true
	touch $@

.venv/precompiled: .venv/installed
	$(BIN)/raygnn precompile
	touch $@

# Tests run offline, so the model of `encoding: text` is fetched first. Without it, those that need it are skipped.
export HF_HOME ?= $(CURDIR)/.venv/models
text-model: .venv/installed
	$(BIN)/python -c "from raygnn.sources.text.models import folder_of; folder_of('all-MiniLM-L6-v2')"

demo: install
	$(WRAP) $(BIN)/raygnn run jobs/quickstart.yaml resources.trainers=2

test: install
	$(WRAP) $(BIN)/pytest -n 2 -m 'not slow' $(PYTEST_ARGS)

test-slow: install
	$(WRAP) $(BIN)/pytest -n 2 -m slow $(PYTEST_ARGS)

# This is quicker than the two above in turn, since the quick tests run while the slow ones wait for Ray.
test-all: install
	$(WRAP) $(BIN)/pytest -n 2 $(PYTEST_ARGS)

gpu-check: $(if $(IN_BUNDLE),,install)
	$(WRAP) $(if $(IN_BUNDLE),$(PYTHON),$(BIN)/python) -m tests.gpu_check $(GPU_CHECK_ARGS)

# For a GPU machine with no network and no Ray. Copy .bundle there with the checkout: .bundle/run make gpu-check
gpu-bundle:
	@test -x $(PACK) || { echo '$(PACK) is missing. On a machine with a network, make gpu-check needs no bundle'; exit 2; }
	$(PACK) .bundle nvidia-ml-py wcmatch bracex

# Every benchmark runs, even after a missed goal. The installs need the network, so they are not wrapped.
bench: install
	@test -n "$$RAYGNN_TEST_HOSTS" || { echo 'Set RAYGNN_TEST_HOSTS to the folder of two-hosts and ray-join'; exit 2; }
	@test -n "$$RAYGNN_TEST_DATA" || { echo 'Set RAYGNN_TEST_DATA to the folder that holds facebook'; exit 2; }
	$(BIN)/python -m tests.benchmarks.peers
	@status=0; for name in $(BENCHMARKS); do \
		echo "== $$name"; began=$$(date +%s); \
		$(WRAP) env $$(test $$name != launches || echo TRITON_INTERPRET=1) \
			$(BIN)/python -u -m tests.benchmarks.$$name || status=1; \
		echo "== $$name took $$(($$(date +%s) - began)) s"; \
	done; exit $$status

bench-scale: install
	@test -n "$$RAYGNN_TEST_HOSTS" || { echo 'Set RAYGNN_TEST_HOSTS to the folder of two-hosts and ray-join'; exit 2; }
	$(WRAP) $(BIN)/python -u -m tests.benchmarks.scale; status=$$?; \
		$(BIN)/python -u -m tests.benchmarks.large_cluster && exit $$status

bench-links: install
	@test -n "$$RAYGNN_TEST_DATA" || { echo 'Set RAYGNN_TEST_DATA to the folder that holds gowalla'; exit 2; }
	@status=0; for name in recommender top_k embeddings knowledge_graph relations temporal baselines; do \
		echo "== $$name"; $(WRAP) $(BIN)/python -u -m tests.benchmarks.$$name || status=1; \
	done; exit $$status

bench-serving: install text-model
	@test -n "$$RAYGNN_TEST_DATA" || { echo 'Set RAYGNN_TEST_DATA to the folder that holds formula1'; exit 2; }
	@status=0; for name in databases text serving; do \
		echo "== $$name"; $(WRAP) $(BIN)/python -u -m tests.benchmarks.$$name || status=1; \
	done; exit $$status

bench-memory: install
	$(WRAP) $(BIN)/python -m tests.benchmarks.startup docs/start-up.png
	$(WRAP) $(BIN)/python -m tests.benchmarks.memory

bench-recovery: install
	$(WRAP) $(BIN)/python -m tests.benchmarks.recovery

bench-start: install
	$(WRAP) $(BIN)/python -m tests.benchmarks.quickstart
	$(WRAP) $(BIN)/python -m tests.benchmarks.sessions
	$(WRAP) $(BIN)/python -m tests.benchmarks.tuning

soak: install
	$(BIN)/python -m tests.benchmarks.soak_simulated
	$(WRAP) $(BIN)/python -m tests.benchmarks.soak

lint: packages
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: packages
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .
	$(BIN)/python -m tests.spec.schema
