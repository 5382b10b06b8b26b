/* Preloaded into a sandbox's programs, for a pinned clock and a seeded random source. It is no boundary.
 *
 * It is linked against nothing, and needs only getenv and syscall, so one build serves glibc and musl.
 * Monotonic clocks stay real: sleeps and timeouts depend on them.
 */
#define _GNU_SOURCE
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>

char *getenv(const char *);
long syscall(long, ...);

#define BILLION 1000000000LL

static int has_clock, has_seed;
static uint64_t start, seed, draws;
static int64_t first_asked;

static int read_number(const char *name, uint64_t *number) {
    const char *digit = getenv(name);
    if (!digit) return 0;
    for (; *digit >= '0' && *digit <= '9'; digit++) *number = *number * 10 + (*digit - '0');
    return 1;
}

__attribute__((constructor)) static void begin(void) {
    has_clock = read_number("KIDGLOVE_CLOCK", &start);
    has_seed = read_number("KIDGLOVE_RANDOM", &seed);
}

/* A program's clock reads `start` when it first asks, and runs from there. */
int clock_gettime(clockid_t clock, struct timespec *now) {
    if (!has_clock || (clock != CLOCK_REALTIME && clock != CLOCK_REALTIME_COARSE))
        return syscall(SYS_clock_gettime, clock, now);
    syscall(SYS_clock_gettime, CLOCK_MONOTONIC, now);
    int64_t real = now->tv_sec * BILLION + now->tv_nsec, first = 0;
    if (__atomic_compare_exchange_n(&first_asked, &first, real, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) first = real;
    int64_t passed = real > first ? real - first : 0;
    now->tv_sec = start + passed / BILLION;
    now->tv_nsec = passed % BILLION;
    return 0;
}

int gettimeofday(long seconds_and_microseconds[2], int zone[2]) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    if (seconds_and_microseconds) {
        seconds_and_microseconds[0] = now.tv_sec;
        seconds_and_microseconds[1] = now.tv_nsec / 1000;
    }
    if (zone) zone[0] = zone[1] = 0;
    return 0;
}

time_t time(time_t *result) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    if (result) *result = now.tv_sec;
    return now.tv_sec;
}

/* SplitMix64's finaliser, by Sebastiano Vigna (public domain). */
static uint64_t mix(uint64_t x) {
    x += 0x9e3779b97f4a7c15;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
}

/* Process ids are the same in every run, and give each process a stream of its own. */
long getrandom(void *buffer, size_t size, unsigned flags) {
    if (!has_seed) return syscall(SYS_getrandom, buffer, size, flags);
    uint64_t stream = mix(mix(seed) + syscall(SYS_getpid)), bits = 0;
    for (size_t at = 0; at < size; at++, bits >>= 8) {
        if (at % 8 == 0) bits = mix(stream + __atomic_fetch_add(&draws, 1, __ATOMIC_RELAXED));
        ((unsigned char *)buffer)[at] = bits;
    }
    return size;
}

int getentropy(void *buffer, size_t size) { return getrandom(buffer, size, 0) < 0 ? -1 : 0; }
