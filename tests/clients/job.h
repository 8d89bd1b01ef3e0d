/* What the C jobs share: checks, test data, and a way to wait without any call of MPI or OpenSHMEM. */
#pragma once

#include <stdint.h>

/* Set by the job, for the message of a failed check. */
extern int rank;
extern char running[80];
/* Changes the test data. */
extern uint32_t round_number;

/* Names the step that begins, and reports it as passed from rank 0. */
void begin(const char *step);
void passed(void);

/* Each ends the process, and so the job, if it does not hold. */
void expect_value(const char *what, long position, long got, long expected);
void expect(const uint8_t *bytes, int size, int stream);

/* Differs by round, stream and position, so that stale, misrouted and shifted bytes all show. */
static inline uint8_t pattern(int stream, uint32_t position)
{
    return ((position + 1) * 2654435761u + (round_number * 4096 + stream) * 2246822519u) >> 24;
}

void fill(uint8_t *bytes, int size, int stream);

/* Counts this process as having done its part of the step, in a file under $TMPDIR. */
void announce(void);
/* How many processes have. */
int announced(void);
/* Stands for computing: sleeps a moment, and fails once the step has lasted a minute. */
void compute(void);
void compute_until_announced(int count);

/* Prints the line by which run.sh knows that this process used the plugin. */
void report_plugin(void);
