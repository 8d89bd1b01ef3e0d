/* What must finish while a rank makes no MPI call. Ranks 0 and 1 share a host, as do 2 and 3. */
#include <mpi.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "job.h"
#include "probe.h"

#define WORLD MPI_COMM_WORLD
#define RANKS 4
#define THREADS 3
#define DRAWS 300
/* Few, since twelve threads spin on however many cores there are. */
#define THREAD_DRAWS 25

struct memory {
    uint64_t wide, swapped;
    uint32_t narrow, flag;
    uint8_t bytes[100000];
};

#define AT(field) offsetof(struct memory, field)

static struct memory *exposed;
static MPI_Win window;

/* Only memory that MPI allocates can be shared within a host. */
static void open_window(int allocate)
{
    MPI_Info info;

    /* Otherwise an accumulate is a get and a put under a lock, which the CPU's atomics do not take. */
    MPI_Info_create(&info);
    MPI_Info_set(info, "acc_single_intrinsic", "true");
    if (allocate) {
        MPI_Win_allocate(sizeof(*exposed), 1, info, WORLD, &exposed, &window);
    } else {
        static struct memory own;

        exposed = &own;
        MPI_Win_create(exposed, sizeof(*exposed), 1, MPI_INFO_NULL, WORLD, &window);
    }
    MPI_Info_free(&info);
    memset(exposed, 0, sizeof(*exposed));
    MPI_Barrier(WORLD);
}

static void close_window(void)
{
    MPI_Win_free(&window);
    passed();
}

static void sends_to_a_busy_rank(const char *step, int count, int size)
{
    uint8_t message[1024];

    begin(step);
    if (rank % 2 == 0) {
        MPI_Sendrecv_replace(message, 1, MPI_BYTE, 2 - rank, 0, 2 - rank, 0, WORLD, MPI_STATUS_IGNORE);
    }
    if (rank == 2) {
        for (int i = 0; i < count; i++) {
            fill(message, size, i);
            MPI_Send(message, size, MPI_BYTE, 0, 1, WORLD);
        }
        announce();
    } else if (rank == 0) {
        /* MPI may hold the sender back until this rank receives, so it is busy for a second at most. */
        for (int naps = 0; naps < 100 && announced() == 0; naps++) {
            usleep(10000);
        }
        for (int i = 0; i < count; i++) {
            MPI_Recv(message, size, MPI_BYTE, 2, 1, WORLD, MPI_STATUS_IGNORE);
            expect(message, size, i);
        }
        announce();
    }
    compute_until_announced(2);
    passed();
}

/* The window has a worker of its own, which has not yet met these peers. */
static void first_put_and_get(void)
{
    static uint8_t bytes[sizeof(exposed->bytes)];

    begin("a first put and get, with their targets outside MPI");
    open_window(0);
    fill(exposed->bytes, sizeof(bytes), rank);
    fill(bytes, sizeof(bytes), rank);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, window);
    announce();
    compute_until_announced(RANKS);
    if (rank == 2) {
        MPI_Put(bytes, sizeof(bytes), MPI_BYTE, 0, AT(bytes), sizeof(bytes), MPI_BYTE, window);
    } else if (rank == 3) {
        MPI_Get(bytes, sizeof(bytes), MPI_BYTE, 1, AT(bytes), sizeof(bytes), MPI_BYTE, window);
    }
    if (rank >= 2) {
        MPI_Win_flush(rank - 2, window);
        announce();
    }
    compute_until_announced(RANKS + 2);
    expect(exposed->bytes, sizeof(bytes), rank == 0 ? 2 : rank);
    expect(bytes, sizeof(bytes), rank == 3 ? 1 : rank);
    MPI_Win_unlock_all(window);
    close_window();
}

static void locks_and_accumulates(void)
{
    enum { TURNS = 20, NUMBERS = 1000 };
    uint32_t ones[NUMBERS], *sums;
    uint64_t count;

    begin("locks and accumulates, on a target that polls its own memory");
    open_window(0);
    sums = (uint32_t *)exposed->bytes;
    for (int i = 0; i < NUMBERS; i++) {
        ones[i] = 1;
    }
    for (int turn = 0; rank != 0 && turn < TURNS; turn++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Get(&count, 1, MPI_UINT64_T, 0, AT(wide), 1, MPI_UINT64_T, window);
        MPI_Win_flush(0, window);
        count++;
        MPI_Put(&count, 1, MPI_UINT64_T, 0, AT(wide), 1, MPI_UINT64_T, window);
        MPI_Win_unlock(0, window);

        MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
        MPI_Accumulate(ones, NUMBERS, MPI_UINT32_T, 0, AT(bytes), NUMBERS, MPI_UINT32_T, MPI_SUM, window);
        MPI_Win_flush(0, window);
        MPI_Accumulate(ones, 1, MPI_UINT32_T, 0, AT(flag), 1, MPI_UINT32_T, MPI_SUM, window);
        MPI_Win_unlock(0, window);
    }
    if (rank == 0) {
        while (__atomic_load_n(&exposed->flag, __ATOMIC_ACQUIRE) < TURNS * (RANKS - 1)) {
            compute();
        }
        expect_value("the count under the lock of rank", 0, exposed->wide, TURNS * (RANKS - 1));
        for (int i = 0; i < NUMBERS; i++) {
            expect_value("sum", i, sums[i], TURNS * (RANKS - 1));
        }
    }
    announce();
    compute_until_announced(RANKS);
    close_window();
}

static void add_from_afar(void)
{
    uint64_t one = 1, ticket, last = 0, guess = 0, next, found;
    uint32_t narrow_one = 1, narrow_ticket;

    for (int i = 0; i < DRAWS; i++) {
        MPI_Fetch_and_op(&one, &ticket, MPI_UINT64_T, 0, AT(wide), MPI_SUM, window);
        MPI_Fetch_and_op(&narrow_one, &narrow_ticket, MPI_UINT32_T, 0, AT(narrow), MPI_SUM, window);
        MPI_Win_flush(0, window);
        expect_value("the rise at draw", i, i == 0 || ticket > last, 1);
        last = ticket;
    }
    for (int swaps = 0; swaps < DRAWS / 10; guess = found) {
        next = guess + 1;
        MPI_Compare_and_swap(&next, &guess, &found, MPI_UINT64_T, 0, AT(swapped), window);
        MPI_Win_flush(0, window);
        swaps += found == guess;
    }
}

static void atomics_beside_the_cpus(const char *step, int allocate)
{
    long own = 0, own_swaps = 0, entries;

    begin(step);
    open_window(allocate);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, window);
    if (rank != 0) {
        entries = srd_counter("wqes");
        add_from_afar();
        entries = srd_counter("wqes") - entries;
        if (rank != 1 || allocate) {
            expect_value("the use of srd by rank", rank, entries >= DRAWS, rank != 1);
        }
        announce();
    }
    while (rank == 0 && announced() < RANKS - 1) {
        for (int i = 0; i < 5000; i++, own++) {
            __atomic_fetch_add(&exposed->wide, 1, __ATOMIC_RELAXED);
            __atomic_fetch_add(&exposed->narrow, 1, __ATOMIC_RELAXED);
        }
        /* A word that changed all the time would starve the others' swaps. */
        if (own_swaps < DRAWS) {
            __atomic_fetch_add(&exposed->swapped, 1, __ATOMIC_RELAXED);
            own_swaps++;
        }
        compute();
    }
    if (rank == 0) {
        expect_value("the total of width", 64, exposed->wide, own + DRAWS * (RANKS - 1));
        expect_value("the total of width", 32, exposed->narrow, (uint32_t)(own + DRAWS * (RANKS - 1)));
        expect_value("the swaps of width", 64, exposed->swapped, own_swaps + DRAWS / 10 * (RANKS - 1));
    }
    compute_until_announced(RANKS - 1);
    MPI_Win_unlock_all(window);
    close_window();
}

static pthread_barrier_t all_drawn;

static void *draw_tickets(void *sum)
{
    int target = (rank + 2) % RANKS;
    uint64_t one = 1, ticket;

    for (int i = 0; i < THREAD_DRAWS; i++) {
        MPI_Fetch_and_op(&one, &ticket, MPI_UINT64_T, target, AT(wide), MPI_SUM, window);
        MPI_Win_flush(target, window);
        __atomic_fetch_add((uint64_t *)sum, ticket, __ATOMIC_RELAXED);
    }
    /* Open MPI closes a thread's endpoints when it exits, even while another thread flushes them. */
    pthread_barrier_wait(&all_drawn);
    return NULL;
}

/* Each thread spins on a worker of its own, and none on the one that the other rank's atomics reach. */
static void threads_that_all_fetch(void)
{
    enum { TICKETS = THREADS * THREAD_DRAWS };
    pthread_t threads[THREADS];
    uint64_t sum = 0;

    begin("three threads a rank in MPI_Fetch_and_op");
    open_window(0);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, window);
    pthread_barrier_init(&all_drawn, NULL, THREADS);
    for (int i = 0; i < THREADS; i++) {
        expect_value("the error at the start of thread", i, pthread_create(&threads[i], NULL, draw_tickets, &sum), 0);
    }
    for (int i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
    }
    announce();
    compute_until_announced(RANKS);
    expect_value("the sum of the tickets of rank", rank, sum, TICKETS * (TICKETS - 1) / 2);
    expect_value("the total of rank", rank, exposed->wide, TICKETS);
    MPI_Win_unlock_all(window);
    close_window();
}

/* With an argument, it runs only the part of that name. */
int main(int argc, char **argv)
{
    const char *part = argc > 1 ? argv[1] : NULL;
    int level, ranks;

    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    expect_value("the size of communicator", 0, ranks, RANKS);
    expect_value("the thread level of rank", rank, level, MPI_THREAD_MULTIPLE);

    if (!part || strcmp(part, "sends") == 0) {
        sends_to_a_busy_rank("1,040 sends of 8 bytes to a busy rank, and no further call", 1040, 8);
        sends_to_a_busy_rank("1,040 sends of 1 KiB to a busy rank, and no further call", 1040, 1024);
        sends_to_a_busy_rank("5,000 sends of 40 bytes to a busy rank, and no further call", 5000, 40);
    }
    if (!part || strcmp(part, "first") == 0) {
        first_put_and_get();
    }
    if (!part || strcmp(part, "locks") == 0) {
        locks_and_accumulates();
    }
    if (!part || strcmp(part, "exact") == 0) {
        atomics_beside_the_cpus("atomics beside the target's own", 0);
        atomics_beside_the_cpus("atomics beside the target's own and those over shared memory", 1);
    }
    if (!part || strcmp(part, "threads") == 0) {
        threads_that_all_fetch();
    }
    MPI_Barrier(WORLD);
    report_plugin();
    return MPI_Finalize();
}
