// Sequence numbers: of the packets in a connection, and of the connections between two interfaces.
#include "plugin_test.h"

class plugin_connection : public plugin_test {
protected:
    void init() override
    {
        open_pair();
    }

    // Names its stream and its place there. Lengths fall on both sides of the inline size.
    static bytes message(uint32_t stream, uint32_t number)
    {
        bytes data(8 + number % 5 * 20, uint8_t(number));
        memcpy(&data[0], &stream, 4);
        memcpy(&data[4], &number, 4);
        return data;
    }

    // Checks that each stream has arrived in order and without a gap, and gives its length.
    std::map<uint32_t, uint32_t> received_streams()
    {
        std::map<uint32_t, uint32_t> lengths;
        for (auto &data : m_inbox[m_receiver]) {
            uint32_t stream;
            memcpy(&stream, data.data(), 4);
            if (data != message(stream, lengths[stream]++)) {
                UCS_TEST_ABORT("message " << lengths[stream] - 1 << " of stream " << stream << " is wrong");
            }
        }
        return lengths;
    }

    void send_stream(uct_ep_h ep, uint32_t stream, uint32_t length)
    {
        for (uint32_t number = 0; number < length; ++number) {
            send(ep, message(stream, number));
        }
    }

    void expect_streams(uint32_t count, uint32_t length)
    {
        flush();
        progress_until([&] { return m_inbox[m_receiver].size() >= count * length; });
        short_progress_loop();
        const auto lengths = received_streams();
        EXPECT_EQ(count, lengths.size());
        for (auto &stream : lengths) {
            EXPECT_EQ(length, stream.second) << "stream " << stream.first;
        }
    }

    void reconnect()
    {
        m_sender->destroy_ep(0);
        m_sender->connect_to_iface(0, *m_receiver);
    }
};

UCS_TEST_P(plugin_connection, order_outlasts_a_16_bit_sequence_number)
{
    send_stream(m_sender->ep(0), 0, 140000);
    expect_streams(1, 140000);
}

UCS_TEST_P(plugin_connection, endpoints_to_one_peer_each_keep_their_order)
{
    const uint32_t streams = 16, length = 200;
    for (uint32_t stream = 1; stream < streams; ++stream) {
        m_sender->connect_to_iface(stream, *m_receiver);
    }
    for (uint32_t number = 0; number < length; ++number) {
        for (uint32_t stream = 0; stream < streams; ++stream) {
            send(m_sender->ep(stream), message(stream, number));
        }
    }
    expect_streams(streams, length);
    EXPECT_EQ(1u, vfs_number(*m_sender, "peers"));
}

// More connections than a one-byte number can tell apart.
UCS_TEST_P(plugin_connection, each_reconnection_starts_afresh)
{
    const uint32_t connections = 600, length = 6;
    for (uint32_t stream = 0; stream < connections; ++stream) {
        send_stream(m_sender->ep(0), stream, length);
        flush();
        reconnect();
        for (int turns = ucs::rand() % 8; turns > 0; --turns) {
            progress();
        }
    }
    expect_streams(connections, length);
}

// A stream that is closed without a flush may lose its end, but nothing else, and harms no other.
UCS_TEST_P(plugin_connection, late_packets_do_not_pass_for_the_next_connection)
{
    const uint32_t connections = 300, length = 10;
    for (uint32_t stream = 0; stream < connections; ++stream) {
        reconnect();
        send_stream(m_sender->ep(0), stream, length);
    }
    flush();
    progress_until([&] { return received_streams()[connections - 1] == length; });
}

// The next interface usually gets the queue pair number of the one that has just closed.
UCS_TEST_P(plugin_connection, restarted_sender_is_a_new_peer)
{
    const uint32_t senders = 20, length = 30;
    for (uint32_t stream = 0; stream < senders; ++stream) {
        send_stream(m_sender->ep(0), stream, length);
        flush();
        progress_until([&] { return received_streams()[stream] == length; });
        m_entities.remove(m_sender);
        m_sender = open_entity();
        m_sender->connect_to_iface(0, *m_receiver);
    }
    expect_streams(senders, length);
}

UCS_TEST_P(plugin_connection, restarted_receiver_gets_nothing_that_was_for_the_old_one)
{
    establish();
    m_entities.remove(m_receiver);
    m_receiver = open_entity();

    send(m_sender->ep(0), message(7, 0));
    // Where a NIC acknowledges a wrong qkey, only this connection shows that the old owner is gone.
    m_sender->connect_to_iface(1, *m_receiver);
    send_stream(m_sender->ep(1), 0, 50);
    expect_streams(1, 50);
    progress_until([&] { return !m_failed_eps.empty(); });
    EXPECT_EQ(std::vector<uct_ep_h>{m_sender->ep(0)}, m_failed_eps);
    m_failed_eps.clear();
}

UCT_INSTANTIATE_SRD_PLUGIN_TEST_CASE(plugin_connection)
