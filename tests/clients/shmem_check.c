/* OpenSHMEM's puts, gets, ordering, atomics and locks. PEs 0 and 1 share a host, as do 2 and 3. */
#include <shmem.h>
#include <string.h>

#include "job.h"
#include "probe.h"

#define PES 4
#define LARGEST (4 << 20)
#define DRAWS 300

static const int sizes[] = {1, 8, 32, 33, 80, 81, 4096, 8929, 65537, LARGEST};

static struct {
    uint64_t wide, bits, flag;
    uint32_t narrow, narrow_bits;
    long lock, guarded;
    uint8_t bytes[LARGEST];
} *heap;

static uint8_t local[LARGEST];
/* The PE on the other host that this one works with, and which works with this one. */
static int far;

static void begin_afresh(const char *step)
{
    begin(step);
    shmem_barrier_all();
    memset(heap, 0, offsetof(__typeof__(*heap), bytes));
    shmem_barrier_all();
}

static void first_put_and_get(void)
{
    begin("a first put and get, with their targets outside OpenSHMEM");
    fill(heap->bytes, 100000, rank);
    fill(local, 100000, rank);
    announce();
    compute_until_announced(PES);
    if (rank == 2) {
        shmem_putmem(heap->bytes, local, 100000, 1);
    } else if (rank == 3) {
        shmem_getmem(local, heap->bytes, 100000, 0);
    }
    shmem_quiet();
    announce();
    compute_until_announced(2 * PES);
    expect(heap->bytes, 100000, rank == 1 ? 2 : rank);
    expect(local, 100000, rank == 3 ? 0 : rank);
    passed();
}

/* The flag must not overtake the data, whether a put or an atomic sets it. */
static void fences(void)
{
    uint64_t turn = 0;

    begin_afresh("puts and gets of every size, in the order of their fences");
    for (size_t i = 0; i < 2 * sizeof(sizes) / sizeof(*sizes); i++) {
        int size = sizes[i / 2];

        round_number++;
        fill(local, size, rank);
        shmem_putmem_nbi(heap->bytes, local, size, far);
        shmem_fence();
        if (++turn % 2) {
            shmem_uint64_p(&heap->flag, turn, far);
        } else {
            shmem_uint64_atomic_inc(&heap->flag, far);
        }
        shmem_uint64_wait_until(&heap->flag, SHMEM_CMP_EQ, turn);
        expect(heap->bytes, size, far);
        shmem_quiet();
        memset(local, 0, size);
        shmem_getmem(local, heap->bytes, size, far);
        expect(local, size, rank);
        shmem_barrier_all();
    }
    passed();
}

/* Each result follows from the one before, so a wrong operation, width or order shows. */
#define EVERY_ATOMIC(type, word, top)                                                                   \
    shmem_##type##_atomic_set(word, top | 6, far);                                                      \
    shmem_quiet();                                                                                      \
    expect_value(#type " result", 1, shmem_##type##_atomic_fetch_add(word, 3, far), top | 6);           \
    expect_value(#type " result", 2, shmem_##type##_atomic_fetch_and(word, top | 12, far), top | 9);    \
    expect_value(#type " result", 3, shmem_##type##_atomic_fetch_or(word, 10, far), top | 8);           \
    expect_value(#type " result", 4, shmem_##type##_atomic_fetch_xor(word, 3, far), top | 10);          \
    expect_value(#type " result", 5, shmem_##type##_atomic_compare_swap(word, 9, 1, far), top | 9);     \
    expect_value(#type " result", 6, shmem_##type##_atomic_compare_swap(word, top | 9, 20, far), top | 9); \
    expect_value(#type " result", 7, shmem_##type##_atomic_swap(word, top | 5, far), 20);               \
    shmem_##type##_atomic_add(word, top | 2, far);                                                      \
    shmem_fence();                                                                                      \
    shmem_##type##_atomic_and(word, 14, far);                                                           \
    shmem_fence();                                                                                      \
    shmem_##type##_atomic_or(word, 3, far);                                                             \
    shmem_fence();                                                                                      \
    shmem_##type##_atomic_xor(word, top | 1, far);                                                      \
    shmem_quiet();                                                                                      \
    expect_value(#type " result", 8, shmem_##type##_atomic_fetch(word, far), top | 6)

static void every_atomic(void)
{
    begin_afresh("every atomic of 32 and 64 bits, on a target that computes");
    if (rank >= 2) {
        EVERY_ATOMIC(uint32, &heap->narrow, 1u << 31);
        EVERY_ATOMIC(uint64, &heap->wide, 1ul << 63);
        announce();
    }
    compute_until_announced(2);
    expect_value("the word after the one of width", 32, heap->narrow_bits, 0);
    expect_value("the word of width", 64, heap->wide, rank < 2 ? 1ul << 63 | 6 : 0);
    passed();
}

static void atomics_beside_the_cpus(void)
{
    long own = 0, entries;

    begin_afresh("atomics beside the target's own and those over shared memory");
    if (rank != 0) {
        entries = srd_counter("wqes");
        for (int i = 0; i < DRAWS; i++) {
            shmem_uint64_atomic_fetch_inc(&heap->wide, 0);
            shmem_uint32_atomic_inc(&heap->narrow, 0);
            shmem_uint64_atomic_xor(&heap->bits, (uint64_t)(i + 1) << 16 * rank, 0);
        }
        shmem_quiet();
        expect_value("the use of srd by PE", rank, srd_counter("wqes") - entries >= DRAWS, rank != 1);
        announce();
    }
    while (rank == 0 && announced() < PES - 1) {
        for (int i = 0; i < 5000; i++, own++) {
            __atomic_fetch_add(&heap->wide, 1, __ATOMIC_RELAXED);
            __atomic_fetch_add(&heap->narrow, 1, __ATOMIC_RELAXED);
            __atomic_fetch_xor(&heap->bits, 1, __ATOMIC_RELAXED);
        }
        compute();
    }
    if (rank == 0) {
        /* The exclusive or of 1 to a multiple of four is that multiple. */
        expect_value("the bits of width", 64, heap->bits, DRAWS * 0x0001000100010000ul);
        expect_value("the total of width", 64, heap->wide, own + DRAWS * (PES - 1));
        expect_value("the total of width", 32, heap->narrow, (uint32_t)(own + DRAWS * (PES - 1)));
    }
    compute_until_announced(PES - 1);
    passed();
}

static void locks(void)
{
    enum { TURNS = 20 };

    begin_afresh("a lock, and a target that polls its own memory");
    for (int turn = 0; rank != 0 && turn < TURNS; turn++) {
        shmem_set_lock(&heap->lock);
        shmem_long_p(&heap->guarded, shmem_long_g(&heap->guarded, 0) + 1, 0);
        shmem_quiet();
        shmem_clear_lock(&heap->lock);
        shmem_uint64_atomic_inc(&heap->flag, 0);
        shmem_quiet();
    }
    if (rank == 0) {
        while (__atomic_load_n(&heap->flag, __ATOMIC_ACQUIRE) < TURNS * (PES - 1)) {
            compute();
        }
        expect_value("the count under the lock of PE", 0, heap->guarded, TURNS * (PES - 1));
    }
    passed();
}

int main(void)
{
    shmem_init();
    rank = shmem_my_pe();
    far = (rank + 2) % PES;
    expect_value("the PEs of job", 0, shmem_n_pes(), PES);
    heap = shmem_malloc(sizeof(*heap));

    first_put_and_get();
    fences();
    every_atomic();
    atomics_beside_the_cpus();
    locks();

    shmem_barrier_all();
    report_plugin();
    shmem_finalize();
    return 0;
}
