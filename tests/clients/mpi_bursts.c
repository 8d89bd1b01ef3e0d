/* Counts the send queue entries that rank 0 spends on windows of small sends and puts to rank 1. */
#include <mpi.h>
#include <stdio.h>

#include "job.h"
#include "probe.h"

#define WORLD MPI_COMM_WORLD
#define LARGEST_WINDOW 1024
#define MESSAGES (20 * LARGEST_WINDOW)

static uint64_t out[LARGEST_WINDOW], in[LARGEST_WINDOW];
static MPI_Win window;

static void sends(int count)
{
    MPI_Request requests[LARGEST_WINDOW];

    for (int i = 0; i < count; i++) {
        if (rank == 0) {
            MPI_Isend(&out[i], 1, MPI_UINT64_T, 1, 0, WORLD, &requests[i]);
        } else {
            MPI_Irecv(&in[i], 1, MPI_UINT64_T, 0, 0, WORLD, &requests[i]);
        }
    }
    MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
}

static void puts_and_flush(int count)
{
    if (rank == 0) {
        for (int i = 0; i < count; i++) {
            MPI_Put(&out[i], 1, MPI_UINT64_T, 1, i, 1, MPI_UINT64_T, window);
        }
        MPI_Win_flush(1, window);
        MPI_Send(NULL, 0, MPI_BYTE, 1, 1, WORLD);
    } else {
        MPI_Recv(NULL, 0, MPI_BYTE, 0, 1, WORLD, MPI_STATUS_IGNORE);
    }
}

static void measure(const char *name, void (*burst)(int count), int count)
{
    long before = 0;

    /* The first window connects, and is not counted. */
    for (int done = -count; done < MESSAGES; done += count) {
        if (done == 0) {
            before = srd_counter("wqes");
        }
        begin(name);
        fill((uint8_t *)out, count * sizeof(*out), 0);
        burst(count);
        if (rank == 0) {
            MPI_Recv(NULL, 0, MPI_BYTE, 1, 2, WORLD, MPI_STATUS_IGNORE);
        } else {
            expect((uint8_t *)in, count * sizeof(*in), 0);
            MPI_Send(NULL, 0, MPI_BYTE, 0, 2, WORLD);
        }
    }
    if (rank == 0) {
        printf("entries per 1000 %s in windows of %d: %ld\n", name, count,
               (srd_counter("wqes") - before) * 1000 / MESSAGES);
    }
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Win_create(in, sizeof(in), sizeof(*in), MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock_all(0, window);
    for (int count = 64; count <= LARGEST_WINDOW; count *= 4) {
        measure("MPI_Isend", sends, count);
        measure("MPI_Put", puts_and_flush, count);
    }
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    report_plugin();
    return MPI_Finalize();
}
