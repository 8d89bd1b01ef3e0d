.PHONY: gtest gtest-quick gtest-build

# make gtest [FILTER='srd/test_md*'] [ARGS=--compare]
gtest: export FILTER ?= srd/*
gtest: gtest-build
	@$(BUILT)/gtest-bridge $(ARGS) -- "$$FILTER"

gtest-quick: gtest-build
	$(BUILT)/gtest-bridge --quick --timeout 240

gtest-build: all
	gtest-bridge/host/build.sh
	$(BUILT)/gtest-bridge --check-layouts .deps/gtest/tree

test: gtest-quick
