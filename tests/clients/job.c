#include "job.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "probe.h"

#define PATIENCE_SECONDS 60

int rank;
char running[80];
uint32_t round_number;

static char board[4096];
static time_t began;

void begin(const char *step)
{
    snprintf(running, sizeof(running), "%s", step);
    snprintf(board, sizeof(board), "%s/step-%u", getenv("TMPDIR"), ++round_number);
    began = time(NULL);
}

void passed(void)
{
    if (rank == 0) {
        printf("  ok  %s\n", running);
        fflush(stdout);
    }
}

void expect_value(const char *what, long position, long got, long expected)
{
    if (got != expected) {
        fprintf(stderr, "rank %d, %s: %s %ld is %ld, not %ld\n", rank, running, what, position, got, expected);
        _exit(1);
    }
}

void fill(uint8_t *bytes, int size, int stream)
{
    for (int i = 0; i < size; i++) {
        bytes[i] = pattern(stream, i);
    }
}

void expect(const uint8_t *bytes, int size, int stream)
{
    for (int i = 0; i < size; i++) {
        if (bytes[i] != pattern(stream, i)) {
            expect_value("byte", i, bytes[i], pattern(stream, i));
        }
    }
}

void announce(void)
{
    int file = open(board, O_WRONLY | O_CREAT | O_APPEND, 0600);

    expect_value("the length written to descriptor", file, write(file, "x", 1), 1);
    close(file);
}

int announced(void)
{
    struct stat status;

    return stat(board, &status) == 0 ? status.st_size : 0;
}

void compute(void)
{
    if (time(NULL) - began > PATIENCE_SECONDS) {
        fprintf(stderr, "rank %d, %s: the others are stuck while this rank makes no call\n", rank, running);
        _exit(1);
    }
    usleep(100);
}

void compute_until_announced(int count)
{
    while (announced() < count) {
        compute();
    }
}

void report_plugin(void)
{
    printf("plugin WQEs: %ld\n", srd_counter("wqes"));
    fflush(stdout);
}
