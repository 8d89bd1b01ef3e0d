.PHONY: memcheck

# The integration tests with every child under valgrind. FILTER selects tests by name.
memcheck: all
	$(with_valgrind) SRD_TEST_VALGRIND=1 cargo test --release --test srd -- $(FILTER)
