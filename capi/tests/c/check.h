// Assertions, and the set-up that the C tests share.
#include <ringport.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EQUAL(found, wanted) equal((long long)(found), (long long)(wanted), #found, __LINE__)
#define TRUE(condition) EQUAL(!!(condition), 1)
#define OK(call) EQUAL(call, 0)
#define FAILS(call, code, words) \
    (EQUAL(call, RINGPORT_E_##code), TRUE(strstr(ringport_last_error(), words)))

static inline void equal(long long found, long long wanted, const char *text, int line) {
    if (found != wanted) {
        fprintf(stderr, "line %d: %s is %lld, not %lld (last error: %s)\n", line, text, found, wanted,
                ringport_last_error());
        exit(1);
    }
}

static inline ringport_pool *new_pool(uint32_t buffers) {
    ringport_pool *pool;
    ringport_pool_config config = RINGPORT_INIT(ringport_pool_config);
    config.buffers = buffers;
    config.huge_pages = RINGPORT_HUGE_PAGES_OFF;
    OK(ringport_pool_open(&config, &pool));
    return pool;
}

static inline ringport_pool_stats levels(ringport_pool *pool) {
    ringport_pool_stats stats = RINGPORT_INIT(ringport_pool_stats);
    OK(ringport_pool_get_stats(pool, &stats));
    return stats;
}
