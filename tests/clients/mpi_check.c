/* Point-to-point, collective and one-sided MPI calls from 0 bytes to 16 MiB, with every value checked. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "job.h"

#define LARGEST (16 << 20)
#define GUARD 64
#define UNTOUCHED 0xa5
#define WORLD MPI_COMM_WORLD

/* Both sides of the inline sizes, of one packet, and of UCP's usual rendezvous thresholds. */
static const int sizes[] = {0,    1,    8,    23,   24,   25,    32,    33,      72,      73,     80,
                            81,   1024, 4096, 8192, 8927, 8928,  8929,  65537,   262144,  1 << 20,
                            (4 << 20) + 3,    LARGEST};

static int ranks, left, right;
static uint8_t *out, *in, *exposed;
static MPI_Win window;

static void expect_untouched(const uint8_t *bytes, int from)
{
    for (int i = from; i < from + GUARD; i++) {
        expect_value("guard byte", i, bytes[i], UNTOUCHED);
    }
}

static void expect_only(const uint8_t *bytes, int size, int stream)
{
    expect(bytes, size, stream);
    expect_untouched(bytes, size);
}

static void fill_numbers(uint8_t *bytes, int size)
{
    for (int i = 0; i < size / 4; i++) {
        ((uint32_t *)bytes)[i] = (rank + 1) * (i + round_number);
    }
}

static void expect_sums(const uint8_t *bytes, int size)
{
    uint32_t weight = ranks * (ranks + 1) / 2;

    for (int i = 0; i < size / 4; i++) {
        expect_value("sum", i, ((const uint32_t *)bytes)[i], (uint32_t)(weight * (i + round_number)));
    }
}

static void ring(int size)
{
    MPI_Status status;
    int received;

    fill(out, size, rank);
    MPI_Sendrecv(out, size, MPI_BYTE, right, 0, in, size + GUARD, MPI_BYTE, left, 0, WORLD, &status);
    MPI_Get_count(&status, MPI_BYTE, &received);
    expect_value("length from rank", left, received, size);
    expect_only(in, size, left);
}

static void unexpected_synchronous(int size)
{
    MPI_Request request;

    fill(out, size, rank);
    MPI_Issend(out, size, MPI_BYTE, left, 1, WORLD, &request);
    MPI_Probe(right, 1, WORLD, MPI_STATUS_IGNORE);
    MPI_Recv(in, size, MPI_BYTE, right, 1, WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    expect_only(in, size, right);
}

/* Everybody floods rank 0, which must match each sender's messages in the order of sending. */
static void many_to_one(int size)
{
    enum { BURST = 128 };
    int count = size <= 16384 ? BURST : size <= LARGEST / 4 ? 4 : 1;
    MPI_Request requests[BURST];

    if (rank != 0) {
        for (int i = 0; i < count; i++) {
            fill(out + i * size, size, rank * BURST + i);
            MPI_Isend(out + i * size, size, MPI_BYTE, 0, i, WORLD, &requests[i]);
        }
        MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
        return;
    }
    int *next = calloc(ranks, sizeof(*next));
    for (int i = 0; i < count * (ranks - 1); i++) {
        MPI_Status status;

        /* A receive from any source can hang in MPICH 5.0.2, over TCP as well. */
        MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        MPI_Recv(in, size, MPI_BYTE, status.MPI_SOURCE, MPI_ANY_TAG, WORLD, &status);
        expect_value("tag from rank", status.MPI_SOURCE, status.MPI_TAG, next[status.MPI_SOURCE]++);
        expect_only(in, size, status.MPI_SOURCE * BURST + status.MPI_TAG);
    }
    free(next);
}

static void strided(int size)
{
    MPI_Datatype every_other_run;
    int runs = size / 64;

    MPI_Type_vector(runs, 32, 64, MPI_BYTE, &every_other_run);
    MPI_Type_commit(&every_other_run);
    fill(out, size, rank);
    MPI_Sendrecv(out, 1, every_other_run, right, 2, in, 1, every_other_run, left, 2, WORLD,
                 MPI_STATUS_IGNORE);
    for (int i = 0; i < size; i++) {
        expect_value("byte", i, in[i], i < runs * 64 && i % 64 < 32 ? pattern(left, i) : UNTOUCHED);
    }
    MPI_Type_free(&every_other_run);
}

static void broadcast(int size)
{
    int root = round_number % ranks;

    if (rank == root) {
        fill(in, size, root);
    }
    MPI_Bcast(in, size, MPI_BYTE, root, WORLD);
    expect_only(in, size, root);
}

static void allreduce(int size)
{
    fill_numbers(out, size);
    MPI_Allreduce(out, in, size / 4, MPI_UINT32_T, MPI_SUM, WORLD);
    expect_sums(in, size);
    expect_untouched(in, size / 4 * 4);
}

static int share_of(int size)
{
    return size <= LARGEST / ranks ? size : size / ranks;
}

static void allgather(int size)
{
    int share = share_of(size);

    fill(out, share, rank);
    MPI_Allgather(out, share, MPI_BYTE, in, share, MPI_BYTE, WORLD);
    for (int peer = 0; peer < ranks; peer++) {
        expect(in + peer * share, share, peer);
    }
}

static void alltoall(int size)
{
    int share = share_of(size);

    for (int peer = 0; peer < ranks; peer++) {
        fill(out + peer * share, share, rank * ranks + peer);
    }
    MPI_Alltoall(out, share, MPI_BYTE, in, share, MPI_BYTE, WORLD);
    for (int peer = 0; peer < ranks; peer++) {
        expect(in + peer * share, share, peer * ranks + rank);
    }
}

static void put_with_fence(int size)
{
    memset(exposed, UNTOUCHED, size + GUARD);
    fill(out, size, rank);
    MPI_Win_fence(MPI_MODE_NOPRECEDE, window);
    MPI_Put(out, size, MPI_BYTE, right, 0, size, MPI_BYTE, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    expect_only(exposed, size, left);
}

static void get_with_fence(int size)
{
    fill(exposed, size, rank);
    MPI_Win_fence(MPI_MODE_NOPRECEDE, window);
    MPI_Get(in, size, MPI_BYTE, left, 0, size, MPI_BYTE, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    expect_only(in, size, left);
}

/* A flush must put the data in target memory, or the get that follows could overtake it. */
static void put_flush_get(int size)
{
    fill(out, size, rank);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, right, 0, window);
    MPI_Put(out, size, MPI_BYTE, right, 1, size, MPI_BYTE, window);
    MPI_Win_flush(right, window);
    MPI_Get(in, size, MPI_BYTE, right, 1, size, MPI_BYTE, window);
    MPI_Win_unlock(right, window);
    expect_only(in, size, rank);
}

static void accumulate(int size)
{
    memset(exposed, 0, size);
    fill_numbers(out, size);
    MPI_Win_fence(MPI_MODE_NOPRECEDE, window);
    MPI_Accumulate(out, size / 4, MPI_UINT32_T, 0, 0, size / 4, MPI_UINT32_T, MPI_SUM, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    if (rank == 0) {
        expect_sums(exposed, size);
    }
}

/* Each ticket must be drawn exactly once. */
static void fetch_and_add(void)
{
    enum { DRAWS = 20 };
    int total = DRAWS * ranks;
    int *drawn = calloc(total, sizeof(*drawn));
    uint64_t one = 1, ticket;

    begin("fetch and add");
    memset(exposed, 0, sizeof(ticket));
    MPI_Barrier(WORLD);
    MPI_Win_lock_all(0, window);
    for (int i = 0; i < DRAWS; i++) {
        MPI_Fetch_and_op(&one, &ticket, MPI_UINT64_T, 0, 0, MPI_SUM, window);
        MPI_Win_flush(0, window);
        expect_value("range of ticket", ticket, ticket < (uint64_t)total, 1);
        drawn[ticket]++;
    }
    MPI_Win_unlock_all(window);
    MPI_Allreduce(MPI_IN_PLACE, drawn, total, MPI_INT, MPI_SUM, WORLD);
    for (int i = 0; i < total; i++) {
        expect_value("draws of ticket", i, drawn[i], 1);
    }
    free(drawn);
}

static void at_every_size(const char *name, void (*check)(int size))
{
    double start = MPI_Wtime();

    for (size_t i = 0; i < sizeof(sizes) / sizeof(*sizes); i++) {
        snprintf(running, sizeof(running), "%s of %d bytes", name, sizes[i]);
        round_number++;
        memset(in, UNTOUCHED, sizes[i] + GUARD);
        check(sizes[i]);
        MPI_Barrier(WORLD);
    }
    if (rank == 0) {
        printf("  ok  %-24s %5.1f s\n", name, MPI_Wtime() - start);
        fflush(stdout);
    }
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    left = (rank + ranks - 1) % ranks;
    right = (rank + 1) % ranks;
    out = malloc(LARGEST);
    in = malloc(LARGEST + GUARD);
    exposed = malloc(LARGEST + GUARD);

    at_every_size("ring", ring);
    at_every_size("unexpected synchronous", unexpected_synchronous);
    at_every_size("many to one", many_to_one);
    at_every_size("strided", strided);
    at_every_size("broadcast", broadcast);
    at_every_size("allreduce", allreduce);
    at_every_size("allgather", allgather);
    at_every_size("alltoall", alltoall);

    MPI_Win_create(exposed, LARGEST + GUARD, 1, MPI_INFO_NULL, WORLD, &window);
    at_every_size("put with fence", put_with_fence);
    at_every_size("get with fence", get_with_fence);
    at_every_size("put, flush, get", put_flush_get);
    at_every_size("accumulate", accumulate);
    fetch_and_add();
    MPI_Win_free(&window);
    passed();
    report_plugin();
    return MPI_Finalize();
}
