// Forwards between two ports, both ways, until COUNT packets have passed or it is interrupted.
//
//     cc forward.c -o forward $(pkg-config --cflags --libs ringport)
//     ./forward rdma:mlx5_0 rdma:mlx5_1 [COUNT [BURST]]
#include <inttypes.h>
#include <ringport.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

enum { LARGEST_BURST = 256, POLLS_BETWEEN_EVENTS = 1 << 16 };

// One direction. The packets that the send ring had no room for are `left`, from `next` on.
struct lane {
    ringport_rx_queue *rx;
    ringport_tx_queue *tx;
    ringport_packet **next;
    size_t left;
    ringport_packet *packets[LARGEST_BURST];
};

static volatile sig_atomic_t interrupted;

static void interrupt(int signal) { interrupted = signal; }

static int check(int result) {
    if (result < 0) {
        fprintf(stderr, "forward: %s\n", ringport_last_error());
        exit(1);
    }
    return result;
}

static inline size_t step(struct lane *lane, size_t burst) {
    ringport_packet **next = lane->next;
    size_t left = lane->left;
    if (left == 0) {
        next = lane->packets;
        left = check(ringport_rx_recv(lane->rx, next, burst));
    }
    if (left == 0) {
        check(ringport_tx_reclaim(lane->tx));
        return 0;
    }
    size_t sent = check(ringport_tx_send(lane->tx, next, left));
    lane->next = next + sent;
    lane->left = left - sent;
    return sent;
}

static void show_events(ringport_port *port, const char *spec) {
    ringport_event event = RINGPORT_INIT(ringport_event);
    while (check(ringport_port_poll_event(port, &event)))
        fprintf(stderr, "%s: %s\n", spec, event.text);
}

int main(int argc, char **argv) {
    uint64_t count = argc > 3 ? strtoull(argv[3], NULL, 10) : UINT64_MAX;
    size_t burst = argc > 4 ? strtoul(argv[4], NULL, 10) : LARGEST_BURST;
    if (argc < 3 || argc > 5 || count < 1 || burst < 1 || burst > LARGEST_BURST) {
        fprintf(stderr, "usage: forward PORT PORT [COUNT [BURST, up to %d]]\n", LARGEST_BURST);
        return 2;
    }
    signal(SIGINT, interrupt);

    ringport_pool *pool;
    ringport_pool_config pool_config = RINGPORT_INIT(ringport_pool_config);
    pool_config.buffers = 8192;
    check(ringport_pool_open(&pool_config, &pool));
    ringport_cache *cache;
    check(ringport_cache_open(pool, &cache));

    ringport_port *ports[2];
    ringport_port_config config = RINGPORT_INIT(ringport_port_config);
    config.rx_queues = config.tx_queues = 1;
    struct lane lanes[2] = {0};
    for (int i = 0; i < 2; i++) {
        check(ringport_port_open(argv[1 + i], &config, pool, &ports[i]));
        check(ringport_port_get_rx_queue(ports[i], 0, &lanes[i].rx));
        check(ringport_port_get_tx_queue(ports[i], 0, &lanes[1 - i].tx));
    }

    for (uint64_t passed = 0; passed < count && !interrupted;) {
        for (int polls = 0; polls < POLLS_BETWEEN_EVENTS && passed < count && !interrupted; polls++) {
            passed += step(&lanes[0], burst);
            passed += step(&lanes[1], burst);
        }
        for (int i = 0; i < 2; i++)
            show_events(ports[i], argv[1 + i]);
    }

    for (struct lane *lane = lanes; lane < lanes + 2; lane++) {
        check(ringport_packets_free(lane->next, lane->left));
        check(ringport_tx_drain(lane->tx, 5000000));
    }
    for (int i = 0; i < 2; i++) {
        ringport_counters rx = RINGPORT_INIT(ringport_counters), tx = rx;
        check(ringport_port_get_counters(ports[i], RINGPORT_RX, RINGPORT_ALL_QUEUES, &rx));
        check(ringport_port_get_counters(ports[i], RINGPORT_TX, RINGPORT_ALL_QUEUES, &tx));
        printf("%s: received %" PRIu64 ", sent %" PRIu64 ", dropped %" PRIu64 "\n", argv[1 + i],
               rx.packets, tx.packets, rx.drops + tx.drops);
        ringport_port_close(ports[i]);
    }
    ringport_cache_close(cache);
    ringport_pool_close(pool);
    return 0;
}
