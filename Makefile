PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
INSTALLED := $(VENV)/.installed
LOCK := requirements-dev.txt
WORKERS ?= auto
FEATURES := batchnorm budget checkpointing device_check diagnose distributed growth hugging_face logits rotation runs sequences stepping text

.PHONY: demo test test-long quick core-alone lock lint exports pytest cuda mps bounds oldest kaggle colab newest uncapped notebooks tutorials wheel export outputs docs bench

demo: $(INSTALLED)
	python -m fastai_accum

test: lint exports pytest core-alone notebooks wheel

test-long: $(INSTALLED)
	pytest --quiet --long --numprocesses $(WORKERS)

quick: $(INSTALLED)
	pytest --quiet --quick --numprocesses $(WORKERS)

# The second install adds nothing, and fails, if the lock does not meet settings.ini.
$(INSTALLED): $(LOCK) settings.ini setup.py
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --no-deps --requirement $(LOCK)
	$(VENV)/bin/pip install --quiet --no-index --no-build-isolation --editable '.[dev]'
	touch $@

# One file for every platform, and every Python from the oldest supported.
lock:
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet uv
	sed -nE 's/^(dev_)?requirements = //p' settings.ini | tr ' ' '\n' | $(VENV)/bin/uv pip compile - --quiet --upgrade \
		--universal --python-version $$(sed -n 's/^min_python = //p' settings.ini) \
		--no-annotate --custom-compile-command 'make lock' --output-file $(LOCK)

lint: $(INSTALLED)
	ruff check .
	ruff format --check .
	mypy
	lint-imports --no-cache

# Exports afresh in a copy, so that a module left without a notebook shows too.
exports: $(INSTALLED)
	set -e; copy=$$(mktemp -d); trap 'rm -rf "$$copy"' EXIT; \
	cp -r nbs fastai_accum pyproject.toml "$$copy"; \
	(cd "$$copy"; find fastai_accum -name '*.py' ! -name '__*' -delete; nbdev-export; nbdev-clean); \
	diff -r -x __pycache__ fastai_accum "$$copy/fastai_accum"; diff -r nbs "$$copy/nbs"

pytest: $(INSTALLED)
	pytest --quiet --numprocesses $(WORKERS)

# The core's tests, in a copy of the package without any feature. `CASES=` runs them all.
CASES ?= --quick
core-alone: $(INSTALLED)
	set -e; copy=$$(mktemp -d); trap 'rm -rf "$$copy"' EXIT; \
	cp -r fastai_accum tests pyproject.toml "$$copy"; cd "$$copy"; \
	for name in $(FEATURES); do rm -r fastai_accum/$$name; perl -ni -e "print unless /^from \.$$name\b/" fastai_accum/__init__.py; done; \
	python -m pytest --quiet --numprocesses $(WORKERS) $(CASES) tests/core tests/model tests/loss tests/utils

cuda: $(INSTALLED)
	pytest -rs tests/together/test_cuda.py tests/together/on_device.py --device cuda

mps: $(INSTALLED)
	pytest -rs tests/together/on_device.py --device mps

# The tests at both ends of the ranges in settings.ini, and on what Kaggle and Colab have installed, each in an
# environment of its own. uv takes each Python from the PATH, or else downloads it.
bounds: oldest kaggle colab newest
INTERPRETER = $(VENV)/bin/python
# Parts of fastai 2.8.7 and 2.8.8 fail by themselves with later releases of fastcore, fasttransform and plum.
oldest: PINS = 'fastcore<2' 'plum-dispatch<2.10'
oldest: EDIT = s/>=/==/g
uncapped: EDIT = s/,<[^ ]*//g
kaggle: INTERPRETER = 3.12
kaggle: PINS = 'torch==2.10.*' fastai==2.8.7 'fastcore<2' 'plum-dispatch<2.10'
colab: INTERPRETER = 3.13
colab: PINS = 'torch==2.11.*' fastai==2.8.8 'fastcore<2.2' fasttransform==0.0.2 'plum-dispatch<2.10'
oldest kaggle colab newest uncapped: $(INSTALLED)
	$(VENV)/bin/pip install --quiet uv
	uv venv --quiet --clear --python $(INTERPRETER) $(VENV)/$@
	uv pip install --quiet --python $(VENV)/$@ $$(sed -n 's/^requirements = //p' settings.ini | sed -E '$(EDIT)') $(PINS) \
		--editable . accelerate bitsandbytes datasets hypothesis ipykernel peft pytest pytest-xdist timm torchdata transformers
	uv pip list --quiet --python $(VENV)/$@ | grep -E '^(torch|fastai|fastcore|transformers|accelerate) '
	$(VENV)/$@/bin/python -m pytest --quiet --numprocesses $(WORKERS)

notebooks: $(INSTALLED)
	OMP_NUM_THREADS=1 nbdev-test --n-workers 2 --skip-file-re '^[_.]|^(images|language_models)\.'

# These two guides take minutes, and one downloads a model.
tutorials: $(INSTALLED)
	nbdev-test nbs/guides --file-re '^(images|language_models)\.' --n-workers 0

# Builds the wheel from the source distribution, and runs the demo from it outside the checkout.
wheel: $(INSTALLED)
	set -e; out=$$(mktemp -d); trap 'rm -rf "$$out"' EXIT; \
	python -m build --quiet --outdir "$$out" .; cd "$$out"; \
	pip install --quiet --no-deps --target site *.whl; cd site; test -f fastai_accum/py.typed; \
	python -m fastai_accum | tee demo.txt; grep -q 'AccumulateGradients.*  exact' demo.txt; grep -q 'to_budget.*  exact' demo.txt

export: $(INSTALLED)
	ruff format --quiet .
	nbdev-clean
	nbdev-export

# Warnings of other packages would put local paths into the outputs.
outputs: export
	OMP_NUM_THREADS=1 PYTHONWARNINGS=ignore nbdev-test --save --n-workers 2
	nbdev-clean

# Needs Quarto on the PATH. The README's links are made to work in a checkout, where there is no site.
docs: $(INSTALLED)
	PYTHONPATH=tests python tests/together/guarantees.py
	nbdev-docs
	nbdev-readme
	perl -pi -e 's/\[(`[^`]+`)\]\(\.[^)]*\)/$$1/g; s/\]\((?=[\w\/]+\.(ipynb|md|svg)[)#])/](nbs\//g' README.md

bench: $(INSTALLED)
	$(VENV)/bin/pip install --quiet --constraint $(LOCK) --editable '.[bench]'
	python benchmarks/run.py $(ONLY)
