.PHONY: clients test-openmpi

clients: all
	clients/run.sh openmpi mpich nixl

test: test-openmpi
test-openmpi: all
	clients/run.sh openmpi
