# Each target installs what it needs from pinned versions. PYTHON names the interpreter to build on (python3).
CORE := .venv-core/bin
DEV := .venv/bin
unexport PYTHONDONTWRITEBYTECODE  # or torch and vLLM are compiled at every import
REAL_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac

.DEFAULT_GOAL := manifest
.PHONY: test-quality test-slurm script demo test lint reproduce manifest engines served models presets benchmark quality portability pins core dev vllm vllm-mi210

demo:  ## the whole chain on a miniature Clef, on the CPU
	./run_all.sh --demo

test: dev vllm  ## a test that hangs fails after ten minutes, with every thread's stack
	OMP_NUM_THREADS=1 $(DEV)/python -m pytest -q -n 2 --dist loadfile --max-worker-restart 0 \
		-o faulthandler_timeout=600 -o faulthandler_exit_on_timeout=true $(ARGS)

test-quality: dev  ## compare-models on real models: its advice against random choices, and its memory
	CLEF_TEST_QUALITY=1 $(DEV)/python -m pytest -q -s tests/measure/test_real_models.py

test-slurm: dev  ## examples/slurm.sh on a cluster of this machine; needs root, slurmctld, slurmd and slurm-client
	CLEF_TEST_SLURM=1 $(DEV)/python -m pytest -q tests/cli/test_examples.py -k slurm

lint: dev
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy *.py clef_fp8 tools
	$(DEV)/shellcheck run_all.sh tools/*.sh examples/*.sh .ci/run

reproduce: core  ## repeat the run that MANIFEST.json describes, on a real model
	$(CORE)/python quantize_fp8.py --reproduce MANIFEST.json

script: core  ## assemble quantize_fp8.py from the modules
	$(CORE)/python -m tools.assemble

manifest: script  ## the same, and refresh MANIFEST.json with it; this fails if a file would change
	rm -rf build/manifest
	$(CORE)/python quantize_fp8.py --src $(REAL_MODEL) --block-size 64 64 --dst build/manifest
	$(CORE)/python quantize_fp8.py --diff MANIFEST.json build/manifest/MANIFEST.json
	cp build/manifest/MANIFEST.json MANIFEST.json
	rm -rf build/manifest

engines: dev vllm vllm-mi210  ## learn the families from the engines, try each, and rewrite docs/models.md's table
	rm -rf build/engines
	$(DEV)/python -m tools.engines $(ARGS)

served: dev  ## ARGS='VLLM_PYTHON build/engines/FAMILY...': the copies' loss with real kernels, after `make engines`
	OMP_NUM_THREADS=1 $(DEV)/python -m tools.served $(ARGS)

models: dev vllm  ## the miniatures of tests/families in every scheme
	CLEF_SWEEP=all OMP_NUM_THREADS=1 $(DEV)/python -m pytest -q tests/families $(ARGS)

presets: dev vllm  ## every preset against llm-compressor, on a real model too; see docs/presets.md
	CLEF_PRESETS=all OMP_NUM_THREADS=1 $(DEV)/python -m pytest -q tests/formats tests/prove/audit tests/families/test_sweep.py tests/families/test_vllm.py $(ARGS)

benchmark: dev  ## needs 35 GB of disk
	$(DEV)/python -m tools.benchmark $(ARGS)

quality: dev
	$(DEV)/python -m tools.quality $(ARGS)

portability: core
	$(CORE)/python -m tools.portability $(ARGS)

PIN := $(DEV)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate pyproject.toml
pins: dev  ## after a change to the dependencies in pyproject.toml
	$(PIN) --all-extras --group dev -o requirements/dev.txt
	$(PIN) --constraints requirements/dev.txt -o requirements/core.txt

core dev vllm vllm-mi210:
	@tools/setup_env.sh $@ >/dev/null
