// A DPDK program that forwards through libringport out of its own mempool, with no copy. Frames
// arrive in mbufs, have their MAC addresses swapped there, and leave from them.
//
//     cc dpdk_mempool.c -o dpdk_mempool $(pkg-config --cflags --libs ringport libdpdk)
//     ./dpdk_mempool --no-pci --no-huge -- rdma:mlx5_0 rdma:mlx5_1 [COUNT [BURST]]
#include <inttypes.h>
#include <ringport.h>
#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_ether.h>
#include <rte_mbuf.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    MBUFS = 16383,
    // The pool's share of them: enough for the rings and this thread's cache.
    SHARE = 12288,
    LARGEST_BURST = 256,
    // A frame of the largest MTU takes five mbufs.
    MOST_SEGMENTS = 5 * LARGEST_BURST,
};

static struct rte_mempool *mempool;
static ringport_pool *pool;
// How many of the mempool's buffers the pool has, whether free, in rings or in packets.
static int lent;
static volatile sig_atomic_t interrupted;

static void interrupt(int signal) { interrupted = signal; }

static int check(int result) {
    if (result < 0)
        rte_exit(1, "%s\n", ringport_last_error());
    return result;
}

// The mempool has no private area, so each buffer directly follows its mbuf.
static struct rte_mbuf *mbuf_of(void *buffer) { return (struct rte_mbuf *)buffer - 1; }

static void list_buffer(struct rte_mempool *from, void *list, void *mbuf, unsigned index) {
    (void)from;
    ((void **)list)[index] = ((struct rte_mbuf *)mbuf)->buf_addr;
}

static void open_pool(void) {
    static void *buffers[MBUFS];
    rte_mempool_obj_iter(mempool, list_buffer, buffers);
    uintptr_t low = UINTPTR_MAX, high = 0;
    for (int i = 0; i < MBUFS; i++) {
        low = RTE_MIN(low, (uintptr_t)buffers[i]);
        high = RTE_MAX(high, (uintptr_t)buffers[i] + RTE_MBUF_DEFAULT_BUF_SIZE);
    }
    ringport_host_memory memory = RINGPORT_INIT(ringport_host_memory);
    memory.region = (void *)low;
    memory.region_bytes = high - low;
    memory.buffers = buffers;
    ringport_pool_config config = RINGPORT_INIT(ringport_pool_config);
    config.buffers = MBUFS;
    config.headroom = RTE_PKTMBUF_HEADROOM;
    config.buffer_size = RTE_MBUF_DEFAULT_DATAROOM;
    check(ringport_pool_open_on(&config, &memory, &pool));
}

// Trades empty buffers until the pool has from `share` to `share + slack` of them, if it can.
static void balance(int share, int slack) {
    struct rte_mbuf *mbufs[LARGEST_BURST];
    void *buffers[LARGEST_BURST];
    while (lent < share && rte_pktmbuf_alloc_bulk(mempool, mbufs, LARGEST_BURST) == 0) {
        for (int i = 0; i < LARGEST_BURST; i++)
            buffers[i] = mbufs[i]->buf_addr;
        check(ringport_pool_give(pool, buffers, LARGEST_BURST));
        lent += LARGEST_BURST;
    }
    for (int count = 1; lent > share + slack && count > 0; lent -= count) {
        count = check(ringport_pool_take_back(pool, buffers, LARGEST_BURST));
        for (int i = 0; i < count; i++) {
            mbufs[i] = mbuf_of(buffers[i]);
            rte_pktmbuf_reset(mbufs[i]);
        }
        rte_pktmbuf_free_bulk(mbufs, count);
    }
}

// In place of rte_eth_rx_burst.
static int receive_mbufs(ringport_rx_queue *rx, struct rte_mbuf **mbufs, size_t room) {
    ringport_packet *packets[LARGEST_BURST];
    ringport_host_segment segments[MOST_SEGMENTS];
    size_t written;
    int count = check(ringport_rx_recv(rx, packets, room));
    if (count == 0)
        return 0;
    int exported = check(ringport_pool_export(pool, packets, count, segments, MOST_SEGMENTS, &written));
    if (exported < count)
        rte_exit(1, "frames this long need a larger MOST_SEGMENTS\n");
    lent -= written;

    struct rte_mbuf *first = NULL;
    for (ringport_host_segment *segment = segments; segment < segments + written; segment++) {
        struct rte_mbuf *mbuf = mbuf_of(segment->buffer);
        rte_pktmbuf_reset(mbuf);
        mbuf->data_off = segment->offset;
        mbuf->pkt_len = mbuf->data_len = segment->len;
        if (first)
            rte_pktmbuf_chain(first, mbuf);
        else
            *mbufs++ = first = mbuf;
        if (!segment->more)
            first = NULL;
    }
    return count;
}

// In place of rte_eth_tx_burst, for direct mbufs with one reference. It waits for room in the ring.
static void send_mbufs(ringport_tx_queue *tx, struct rte_mbuf **mbufs, int count) {
    ringport_packet *packets[LARGEST_BURST];
    ringport_host_segment segments[MOST_SEGMENTS];
    int listed = 0, sent = 0;
    for (int i = 0; i < count; i++)
        for (struct rte_mbuf *mbuf = mbufs[i]; mbuf; mbuf = mbuf->next)
            segments[listed++] = (ringport_host_segment){mbuf->buf_addr, mbuf->data_off,
                                                         mbuf->data_len, mbuf->next != NULL};
    if (listed > 0)
        check(ringport_pool_import(pool, segments, listed, packets, LARGEST_BURST));
    lent += listed;
    do
        sent += check(ringport_tx_send(tx, packets + sent, count - sent));
    while (sent < count);
}

static void swap_addresses(struct rte_mbuf *mbuf) {
    struct rte_ether_hdr *header = rte_pktmbuf_mtod(mbuf, struct rte_ether_hdr *);
    struct rte_ether_addr source = header->src_addr;
    header->src_addr = header->dst_addr;
    header->dst_addr = source;
}

int main(int argc, char **argv) {
    int used = rte_eal_init(argc, argv);
    if (used < 0)
        rte_exit(1, "cannot start DPDK: %s\n", rte_strerror(rte_errno));
    argc -= used, argv += used;
    uint64_t count = argc > 3 ? strtoull(argv[3], NULL, 10) : UINT64_MAX, passed = 0;
    size_t burst = argc > 4 ? strtoul(argv[4], NULL, 10) : LARGEST_BURST;
    if (argc < 3 || argc > 5 || count < 1 || burst < 1 || burst > LARGEST_BURST)
        rte_exit(2, "usage: dpdk_mempool EAL_OPTIONS -- FROM TO [COUNT [BURST]]\n");
    signal(SIGINT, interrupt);

    mempool = rte_pktmbuf_pool_create("mbufs", MBUFS, 512, 0, RTE_MBUF_DEFAULT_BUF_SIZE, SOCKET_ID_ANY);
    if (!mempool)
        rte_exit(1, "cannot make the mempool: %s\n", rte_strerror(rte_errno));
    open_pool();
    ringport_cache *cache;
    check(ringport_cache_open(pool, &cache));
    balance(SHARE, LARGEST_BURST);

    ringport_port *from, *to;
    ringport_rx_queue *rx;
    ringport_tx_queue *tx;
    ringport_port_config receiver = RINGPORT_INIT(ringport_port_config), sender = receiver;
    receiver.rx_queues = sender.tx_queues = 1;
    check(ringport_port_open(argv[1], &receiver, pool, &from));
    check(ringport_port_open(argv[2], &sender, pool, &to));
    check(ringport_port_get_rx_queue(from, 0, &rx));
    check(ringport_port_get_tx_queue(to, 0, &tx));

    while (passed < count && !interrupted) {
        struct rte_mbuf *mbufs[LARGEST_BURST];
        int received = receive_mbufs(rx, mbufs, burst);
        for (int i = 0; i < received; i++)
            swap_addresses(mbufs[i]);
        send_mbufs(tx, mbufs, received);
        passed += received;
        // Needed where the program keeps, frees or allocates mbufs; forwarding alone is in balance.
        balance(SHARE, LARGEST_BURST);
    }

    check(ringport_tx_drain(tx, 5000000));
    ringport_port_close(from);
    ringport_port_close(to);
    balance(0, 0);
    ringport_cache_close(cache);
    ringport_pool_close(pool);
    printf("forwarded %" PRIu64 "; the mempool has %u of %d mbufs back\n", passed,
           rte_mempool_avail_count(mempool), MBUFS);
    rte_mempool_free(mempool);
    return rte_eal_cleanup();
}
