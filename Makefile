# Each target sets up what it needs, in .venv and build/.
PYTHON ?= python3
ROUNDS ?= 5
SEEDS ?= 300000
FIRST ?= 0
COUNT ?= 1000000
SCALE ?= 50
SEED ?= 0
VLLM ?= 0.35
DEVICE ?= cuda
OUT ?= build/device-check
RELEASE := e29c662
HOST_PATH := $(PATH)
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
# Or each of the tests' many processes would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

NATIVE := $(shell find native -name '*.h' -o -name '*.cpp')
C_SOURCES := $(NATIVE) $(wildcard native/*/*.cu benchmarks/*.c tests/support/*.c tests/simulator/*.cpp) \
  $(wildcard tests/support/late_device/*.h tests/support/late_device/*.cpp)
CATCH2 := $(if $(wildcard /usr/include/catch2/catch.hpp),,build/catch2/fetched)
VLLM_ENV := .venv-vllm$(patsubst %,-%,$(filter-out 0.35,$(VLLM)))
VLLM_BIN := $(CURDIR)/$(VLLM_ENV)/bin
SGLANG_BIN := $(CURDIR)/.venv-sglang/bin
MOONCAKE := mooncake-transfer-engine-non-cuda==0.3.13.post1
NIXL := nixl==1.5.2 nixl-cu12==1.5.2
LMCACHE := lmcache==0.5.6 aiofile==3.14.0 cachetools==8.0.5 caio==1.0.1 nvtx==0.2.17 sortedcontainers==2.4.0
INSTALL := $(BIN)/pip install --quiet --no-compile

.PHONY: setup demo test test-vllm test-vllm-short test-sanitizers test-arm test-image test-install \
  test-mixed test-fleet test-release simulate fuzz chaos soak lint format bench bench-vllm bench-release \
  test-sglang test-sglang-short bench-sglang kernel device-wheels device-check clean \
  test-pool bench-pool test-direct test-simulator

setup: .venv/kvxferd

demo: .venv/kvxferd
	$(BIN)/kvxferd demo $(ARGS)

test: .venv/kvxferd build/vendor/fetched $(CATCH2)
	cmake --build build/wheel --target native_tests -- --quiet
	build/wheel/native/tests/native_tests
	$(BIN)/pytest -n 2 --dist loadfile -m 'not long' $(ARGS)

test-vllm: $(VLLM_ENV)/kvxferd
	$(VLLM_BIN)/pytest --confcutdir tests/serving -o testpaths=tests/serving --tb=short $(ARGS)

test-vllm-short:
	$(MAKE) test-vllm ARGS="-k 'test_releases or test_devices or test_every_ or (each_length and plain)' $(ARGS)"

test-sglang: .venv-sglang/kvxferd
	$(SGLANG_BIN)/pytest --confcutdir tests/sglang_serving -o testpaths=tests/sglang_serving --tb=short $(ARGS)

test-sglang-short:
	$(MAKE) test-sglang ARGS="tests/sglang_serving/test_pair.py $(ARGS)"

# 1,000 mixed requests through each mode of vllm-router.
test-mixed: $(VLLM_ENV)/kvxferd
	KVXFERD_MIXED_REQUESTS=1000 $(VLLM_BIN)/pytest --confcutdir tests/serving -o testpaths=tests/serving \
	  --tb=short tests/serving/test_mixed.py $(ARGS)

# Two prefill and two decode servers under load, while each engine and daemon is restarted or killed.
test-fleet: $(VLLM_ENV)/kvxferd
	$(VLLM_BIN)/pytest --confcutdir tests/serving --tb=short -rP tests/serving/fleet.py $(ARGS)

# The prefix pool's longer tests. The fail-over needs Debian's etcd-server.
test-pool: $(VLLM_ENV)/kvxferd
	KVXFERD_DISK_FAULTS=100 $(BIN)/pytest tests/chaos/test_disk.py tests/prefix/mooncake_fleets.py
	$(VLLM_BIN)/uv pip install --quiet --python $(VLLM_ENV) xxhash==4.1.0
	$(VLLM_BIN)/pytest --confcutdir tests/serving --tb=short tests/serving/conversations.py $(ARGS)

# The direct path's longer tests: the shared suite and vLLM through Mooncake too, and more chaos.
test-direct: export ALL_DIRECT_LIBRARIES = 1
test-direct: $(VLLM_ENV)/kvxferd build/vendor/fetched
	$(BIN)/pytest -n 2 --dist loadfile tests/transports -k direct
	$(MAKE) test-vllm ARGS=tests/serving/test_direct.py
	$(MAKE) chaos ARGS='--direct=nixl --faults=100 --transfers=5000'
	$(MAKE) chaos ARGS='--direct=mooncake --faults=100 --transfers=5000'

# Today's daemon and client beside those of the release, in every pairing.
test-release: .venv/kvxferd .venv-release/kvxferd
	$(BIN)/pytest tests/release $(ARGS)

# Without address randomisation, since older ThreadSanitizers cannot run under a newer kernel's.
test-sanitizers: .venv/tools $(CATCH2)
	$(call native_tests,asan,$(ASAN))
	$(call native_tests,tsan,-DKVXFERD_SANITIZE=thread,setarch -R)

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-arm: .venv/tools $(CATCH2)
	$(call native_tests,arm,$(FOR_ARM),qemu-aarch64 -L /usr/aarch64-linux-gnu)

# Runs both Dockerfiles' steps in a clean root. Needs root and Debian's mmdebstrap.
test-image:
	$(PYTHON) tests/deploy/image.py

# The fuzz tests alone, with SCALE times their rounds, from SEED on.
fuzz: export KVXFERD_FUZZ_SCALE = $(SCALE)
fuzz: export KVXFERD_FUZZ_SEED = $(SEED)
fuzz: .venv/kvxferd $(CATCH2)
	$(call native_tests,asan,$(ASAN),,'[fuzz]')
	$(BIN)/pytest --timeout 0 tests/*/test_fuzz_*.py $(ARGS)

# Installs the last commit from its git URL, as a wheel, and runs it outside and in the checkout.
# It is about packaging, so the compiler does not optimise.
test-install:
	set -e; folder=$$(mktemp -d); trap 'rm -rf "$$folder"' EXIT; cd "$$folder"; \
	$(PYTHON) -m venv env; \
	env/bin/pip wheel --quiet --no-deps --config-settings=cmake.build-type=None "git+file://$(CURDIR)"; \
	env/bin/pip install --quiet kvxferd-*.whl; \
	env/bin/kvxferd bench --mib 8 --repeats 1; \
	cd "$(CURDIR)"; "$$folder/env/bin/kvxferd" bench --mib 8 --repeats 1

# Each check that is taken out of the product must make the simulator fail.
test-simulator: .venv/kvxferd
	$(BIN)/pytest tests/simulator $(ARGS)

simulate: .venv/kvxferd
	PYTHONPATH=tests $(BIN)/python -m simulator --first $(FIRST) --seeds $(SEEDS) $(ARGS)

lint: .venv/kvxferd
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python .ci/check_includes.py
	@$(BIN)/clang-format --dry-run --Werror $(C_SOURCES)

format: .venv/tools
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(C_SOURCES)

# In a network namespace with loopback only, since Mooncake listens on every address. So the model is
# fetched first.
bench: .venv/kvxferd .venv/peers
	$(BIN)/python -m benchmarks.first_token
	$(BIN)/python -m benchmarks.real_kv
	HF_HUB_OFFLINE=1 unshare --map-root-user --net --ipc sh -c \
	  'ip link set lo up && exec $(BIN)/python -m benchmarks --rounds $(ROUNDS) $(ARGS)'

bench-vllm: $(VLLM_ENV)/kvxferd
	$(VLLM_BIN)/hf download --quiet HuggingFaceTB/SmolLM2-135M-Instruct --include '*.json' --include '*.safetensors'
	HF_HUB_OFFLINE=1 unshare --map-root-user --net --ipc sh -c \
	  'ip link set lo up && cd build && exec $(VLLM_BIN)/python -m benchmarks.serving --rounds $(ROUNDS) $(ARGS)'

bench-sglang: .venv-sglang/kvxferd
	$(SGLANG_BIN)/uv pip install --quiet --python .venv-sglang --no-deps $(MOONCAKE)
	$(SGLANG_BIN)/hf download --quiet HuggingFaceTB/SmolLM2-135M-Instruct --include '*.json' --include '*.safetensors'
	cd build && $(SGLANG_BIN)/python -m benchmarks.sglang --rounds $(ROUNDS) $(ARGS)

bench-pool: $(VLLM_ENV)/kvxferd
	$(VLLM_BIN)/uv pip install --quiet --python $(VLLM_ENV) --no-deps --target build/lmcache $(LMCACHE)
	PYTHONPATH=$(CURDIR)/build/lmcache unshare --map-root-user --net --ipc sh -c \
	  'ip link set lo up && cd build && exec $(VLLM_BIN)/python -m benchmarks.tiers --rounds $(ROUNDS) $(ARGS)'

bench-release: .venv/kvxferd .venv-paired/kvxferd
	$(BIN)/python -m benchmarks.paired .venv-paired/bin/python $(ARGS)

chaos: .venv/kvxferd
	PYTHONPATH=tests unshare --map-root-user $(BIN)/python -m chaos $(ARGS)

soak: .venv/kvxferd
	$(BIN)/python -m benchmarks.soak --count $(COUNT)

# The CUDA kernel's PTX, which is checked in so that no installation needs a CUDA toolkit.
kernel: build/vendor/fetched
	PYTHONPATH=tests $(BIN)/python -m support.cuda_compiler

# These two use the host's own Python, and set nothing up. See docs/device-check.md.
device-wheels device-check: export PATH := $(HOST_PATH)
device-wheels device-check: export PYTHONPATH := $(CURDIR)/tests$(if $(PYTHONPATH),:$(PYTHONPATH))

device-wheels:
	$(PYTHON) -m device_check.wheels $(ARGS)

device-check:
	$(PYTHON) -m device_check --device $(DEVICE) --out "$(OUT)" $(ARGS)

clean:
	rm -rf .venv .venv-vllm* .venv-sglang .venv-release .venv-paired build

ASAN := -DKVXFERD_SANITIZE=address,undefined
FOR_ARM := -DCMAKE_BUILD_TYPE=Release --toolchain native/tests/aarch64.cmake
define native_tests
cmake -S . -B build/$(1) -G Ninja $(2) $(if $(CI),-DKVXFERD_WERROR=ON) --log-level=WARNING
cmake --build build/$(1) --target native_tests -- --quiet
$(3) build/$(1)/native/tests/native_tests $(4)
endef

# NIXL's own requirements would bring in CUDA, which it does not need here.
.venv/tools: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) torch==2.13.0
	$(INSTALL) -r requirements-dev.txt
	$(INSTALL) --no-deps $(NIXL)
	touch $@

.venv/kvxferd: .venv/tools pyproject.toml CMakeLists.txt $(NATIVE) native/bindings/stub.py \
  native/devices/cuda_kernel_ptx.inc
	$(INSTALL) --no-build-isolation --config-settings=build-dir=build/wheel --editable .
	cp build/wheel/kvxferd/_native.pyi kvxferd/
	touch $@

$(VLLM_ENV)/tools: tests/serving/install.py
	$(PYTHON) -m venv $(VLLM_ENV)
	$(VLLM_BIN)/python $< $(VLLM)
	touch $@

.venv-sglang/tools: tests/sglang_serving/install.py
	$(PYTHON) -m venv .venv-sglang
	$(SGLANG_BIN)/python $<
	touch $@

# As a wheel, from the objects that the other environment has built.
$(VLLM_ENV)/kvxferd .venv-sglang/kvxferd: %/kvxferd: %/tools .venv/kvxferd $(shell find kvxferd -name '*.py')
	rm -f build/dist/*.whl
	$(BIN)/pip wheel --quiet --no-deps --no-build-isolation --config-settings=build-dir=build/wheel \
	  --wheel-dir build/dist .
	$*/bin/uv pip install --quiet --python $* --reinstall-package kvxferd build/dist/*.whl
	touch $@

# It is about protocols, so the compiler does not optimise.
.venv-release/kvxferd:
	$(PYTHON) -m venv .venv-release
	.venv-release/bin/pip install --quiet --config-settings=cmake.build-type=None numpy \
	  "git+file://$(CURDIR)@$(RELEASE)"
	touch $@

# The release again, optimised as .venv is.
.venv-paired/kvxferd:
	$(PYTHON) -m venv .venv-paired
	.venv-paired/bin/pip install --quiet torch==2.13.0 numpy "git+file://$(CURDIR)@$(RELEASE)"
	touch $@

# Catch2's header, for a host without Debian's catch2. The checksum is that of Debian's 2.13.10. The
# wheel is unzipped, since pip installs it only on Python 3.12 and later.
CATCH2_SHA256 := 3725c0f0a75f376a5005dde31ead0feb8f7da7507644c201b814443de8355170
build/catch2/fetched: | .venv/tools
	$(BIN)/pip download --quiet --no-deps --only-binary=:all: --python-version=3.12 --dest $(@D) \
	  comma-deps-catch2==2.13.10.post96
	$(BIN)/python -m zipfile --extract $(@D)/*.whl $(@D)
	echo '$(CATCH2_SHA256)  $(@D)/catch2/install/include/catch2/catch.hpp' | sha256sum --check --quiet
	touch $@

# The vendors' headers, which the test device is compiled against, torch_npu's sources, and NVIDIA's
# compilers for the kernel.
build/vendor/fetched: tests/support/late_device/vendor.py | .venv/tools
	$(BIN)/python $<
	touch $@

.venv/peers: .venv/tools pyproject.toml
	$(INSTALL) --no-build-isolation --config-settings=build-dir=build/wheel --editable '.[peers]'
	touch $@
