// Rules, offloads, sleeping and events, on the model's two ports back to back. The test has the
// link of the first go down after it has sent three frames.
#define _DEFAULT_SOURCE
#include "check.h"
#include <poll.h>

#define RULE "udp dst port 9 => queue 1 mark 7"

// UDP from 198.18.0.1 to 198.19.0.1 port 9, with no checksums.
static const uint8_t FRAME[60] = {2,   0,  0, 0, 0,   9,  2, 0, 0, 0, 0, 1, 8, 0,
                                  69,  0,  0, 46, 0,  0,  0, 0, 64, 17, 0, 0,
                                  198, 18, 0, 1, 198, 19, 0, 1, 4, 0, 0, 9, 0, 26};

static ringport_pool *pool;
static ringport_tx_queue *tx;

static void send_one(ringport_send_request request) {
    ringport_packet *packet;
    EQUAL(ringport_packets_alloc(pool, &packet, 1, 0), 1);
    OK(ringport_packet_extend(packet, FRAME, sizeof FRAME));
    OK(ringport_packets_set_requests(&packet, 1, &request, sizeof request));
    EQUAL(ringport_tx_send(tx, &packet, 1), 1);
    OK(ringport_tx_drain(tx, 30000000));
}

// Sleeps on a queue until the frame that it then sends has woken it.
static ringport_metadata round_trip(ringport_port *port, int queue, ringport_send_request request) {
    ringport_rx_queue *rx;
    ringport_packet *packet;
    ringport_metadata metadata;
    OK(ringport_port_get_rx_queue(port, queue, &rx));
    EQUAL(ringport_rx_arm(rx), 1);
    struct pollfd wake = {.fd = ringport_rx_get_wake_fd(rx), .events = POLLIN};
    EQUAL(poll(&wake, 1, 0), 0);
    send_one(request);
    EQUAL(poll(&wake, 1, 30000), 1);
    EQUAL(ringport_rx_recv(rx, &packet, 1), 1);
    OK(ringport_packets_get_metadata(&packet, 1, &metadata, sizeof metadata));
    OK(ringport_packets_free(&packet, 1));
    return metadata;
}

int main(void) {
    ringport_port_config config = RINGPORT_INIT(ringport_port_config);
    config.rx_queues = 2, config.tx_queues = 1, config.rx_ring = 64;
    config.require = RINGPORT_FEATURE_RX_HASH | RINGPORT_FEATURE_RX_CHECKSUM |
                     RINGPORT_FEATURE_RX_VLAN_STRIP | RINGPORT_FEATURE_RX_TIMESTAMP |
                     RINGPORT_FEATURE_RX_MARK | RINGPORT_FEATURE_TX_CHECKSUM |
                     RINGPORT_FEATURE_TX_VLAN_INSERT;
    ringport_port_needs needs = RINGPORT_INIT(ringport_port_needs);
    OK(ringport_port_probe("rdma:mlx5_0", &config, 0, &needs));
    TRUE(needs.rx_buffers == 128 && needs.tx_buffers == 1024 && needs.rx_queues == 2);

    ringport_port *from, *to;
    pool = new_pool(512);
    OK(ringport_port_open("rdma:mlx5_0", &config, pool, &from));
    OK(ringport_port_open("rdma:mlx5_1", &config, pool, &to));
    OK(ringport_port_get_tx_queue(from, 0, &tx));
    ringport_port_info info = RINGPORT_INIT(ringport_port_info);
    OK(ringport_port_get_info(to, &info));
    TRUE(!strcmp(info.mode, "direct") && !strcmp(info.interface, "sim1") && info.has_mac);
    TRUE((info.features & config.require) == config.require && info.mtu == 1500);
    ringport_link link = RINGPORT_INIT(ringport_link);
    OK(ringport_port_get_link(to, &link));
    TRUE(link.up);

    char rules[100];
    FAILS(ringport_port_add_rule(to, "udp => queue 2"), CONFIG, "queue");
    OK(ringport_port_add_rule(to, RULE));
    int length = ringport_port_get_rules(to, rules, sizeof rules);
    EQUAL(length, strlen(rules));
    TRUE(strstr(rules, "mark 7\n"));
    uint32_t both = RINGPORT_SEND_CHECKSUMS | RINGPORT_SEND_VLAN;
    ringport_metadata seen = round_trip(to, 1, (ringport_send_request){.flags = both, .vlan = 100});
    TRUE(seen.mark == 7 && seen.stripped_vlan == 100 && seen.len == 60 && seen.timestamp > 0);
    TRUE(seen.ip_checksum == RINGPORT_CHECKSUM_GOOD && seen.l4_checksum == RINGPORT_CHECKSUM_GOOD);
    TRUE(seen.flags & RINGPORT_HAS_MARK && seen.flags & RINGPORT_HAS_STRIPPED_VLAN);

    OK(ringport_port_remove_rule(to, RULE));
    OK(ringport_port_get_rules(to, NULL, 0));
    OK(ringport_port_set_rules(to, (const char *[]){"tcp => drop", "ip => queue 0"}, 2));
    seen = round_trip(to, 0, (ringport_send_request){0});
    TRUE(!(seen.flags & RINGPORT_HAS_MARK) && seen.ip_checksum == RINGPORT_CHECKSUM_BAD);

    OK(ringport_port_add_mac(to, FRAME));
    FAILS(ringport_port_add_mac(to, FRAME), CONFIG, "already");
    OK(ringport_port_remove_mac(to, FRAME));
    OK(ringport_port_set_mac(to, FRAME));
    FAILS(ringport_port_remove_mac(to, FRAME), CONFIG, "own");
    OK(ringport_port_set_receive_mode(to, RINGPORT_RECEIVE_ALL));
    FAILS(ringport_port_set_receive_mode(to, 99), UNSUPPORTED, "receive");

    ringport_event event = RINGPORT_INIT(ringport_event);
    struct pollfd due = {.fd = ringport_port_get_event_fd(from), .events = POLLIN};
    for (int tries = 0; event.kind != RINGPORT_EVENT_LINK_DOWN; tries++) {
        EQUAL(poll(&due, 1, 30000), 1);
        TRUE(tries < 200 && ringport_port_poll_event(from, &event) >= 0);
        if (tries < 5)
            send_one((ringport_send_request){0});
    }
    OK(strcmp(event.text, "link down"));

    OK(ringport_port_close(from) | ringport_port_close(to));
    EQUAL(levels(pool).free, 512);
    OK(ringport_pool_close(pool));
    puts("done");
}
