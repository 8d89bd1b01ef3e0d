#include "plugin_test.h"

extern "C" {
#include <infiniband/efadv.h>
#include <ucs/vfs/base/vfs_obj.h>
}

#include <random>

const uint8_t plugin_test::AM_ID;

std::vector<const resource*> plugin_test::plugin_resources()
{
    std::vector<const resource*> resources;
    for (auto resource : enum_resources("srd")) {
        if (resource->component_name == "srd") {
            resources.push_back(resource);
        }
    }
    return resources;
}

void plugin_test::cleanup()
{
    EXPECT_EQ(0u, m_failed_eps.size()) << "an endpoint failed";
    uct_test::cleanup();
}

uct_test::entity *plugin_test::open_entity()
{
    uct_iface_params_t params = {};
    params.field_mask      = UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_ERR_HANDLER |
                             UCT_IFACE_PARAM_FIELD_ERR_HANDLER_ARG;
    params.open_mode       = UCT_IFACE_OPEN_MODE_DEVICE;
    params.err_handler_arg = &m_failed_eps;
    params.err_handler     = [](void *failed, uct_ep_h ep, ucs_status_t) {
        static_cast<std::vector<uct_ep_h>*>(failed)->push_back(ep);
        return UCS_OK;
    };
    entity *e = create_entity(params);
    m_entities.push_back(e);

    auto record = [](void *inbox, void *data, size_t length, unsigned) {
        auto first = static_cast<uint8_t*>(data);
        static_cast<std::vector<bytes>*>(inbox)->emplace_back(first, first + length);
        return UCS_OK;
    };
    m_inbox[e].clear();
    ASSERT_UCS_OK(uct_iface_set_am_handler(e->iface(), AM_ID, record, &m_inbox[e], 0));
    return e;
}

void plugin_test::open_pair()
{
    m_sender   = open_entity();
    m_receiver = open_entity();
    m_sender->connect_to_iface(0, *m_receiver);
}

plugin_test::nic_limits plugin_test::nic() const
{
    efadv_device_attr attr = {};
    ucs::handle<ibv_device**> devices(ibv_get_device_list(nullptr), ibv_free_device_list);
    for (ibv_device **device = devices; *device != nullptr; ++device) {
        if (GetParam()->md_name == ibv_get_device_name(*device)) {
            ibv_context *context = ibv_open_device(*device);
            EXPECT_EQ(0, efadv_query_device(context, &attr, sizeof(attr)));
            ibv_close_device(context);
        }
    }
    return {attr.inline_buf_size, std::max(attr.inline_buf_size, attr.inline_buf_size_ex),
            (attr.device_caps & EFADV_DEVICE_ATTR_CAPS_RDMA_READ) != 0,
            (attr.device_caps & EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE) != 0};
}

std::string plugin_test::vfs_value(const entity &e, const std::string &file)
{
    std::ostringstream path;
    path << "/uct/worker/" << e.worker() << "/iface/" << e.iface();
    // UCX creates an interface's files when its directory is listed.
    ucs_vfs_path_list_dir(path.str().c_str(), [](const char*, void*) {}, nullptr);
    path << "/srd/" << file;
    UCS_STRING_BUFFER_ONSTACK(text, 64);
    ASSERT_UCS_OK(ucs_vfs_path_read_file(path.str().c_str(), &text), << " reading " << path.str());
    std::string value;
    std::istringstream(ucs_string_buffer_cstr(&text)) >> value;
    return value;
}

size_t plugin_test::vfs_number(const entity &e, const std::string &file)
{
    return std::stoul(vfs_value(e, file));
}

plugin_test::bytes plugin_test::pattern(size_t length, uint64_t seed)
{
    std::mt19937_64 random(seed);
    bytes data(length);
    std::generate(data.begin(), data.end(), std::ref(random));
    return data;
}

void plugin_test::progress_until(const std::function<bool()> &done)
{
    const ucs_time_t deadline = ucs::get_deadline(60);
    while (!done()) {
        if (ucs_get_time() > deadline) {
            UCS_TEST_ABORT("no progress for a minute");
        }
        progress();
    }
}

void plugin_test::post(const std::function<ssize_t()> &operation)
{
    ssize_t result;
    progress_until([&] { return (result = operation()) != UCS_ERR_NO_RESOURCE; });
    if (result < 0) {
        ASSERT_UCS_OK(ucs_status_t(result));
    }
}

void plugin_test::send(uct_ep_h ep, const bytes &message)
{
    uint64_t header;
    memcpy(&header, message.data(), sizeof(header));
    post([&] {
        return uct_ep_am_short(ep, AM_ID, header, message.data() + sizeof(header),
                               message.size() - sizeof(header));
    });
}

void plugin_test::establish()
{
    // The receiver's answer is not visible through UCT, but its effect is.
    auto &inbox = m_inbox[m_receiver];
    progress_until([&] {
        const size_t before = vfs_number(*m_sender, "inline_wqes");
        send(m_sender->ep(0), pattern(vfs_number(*m_sender, "inline_size"), 0));
        const bool was_inline = vfs_number(*m_sender, "inline_wqes") > before;
        progress_until([&] { return !inbox.empty(); });
        inbox.clear();
        flush();
        return was_inline;
    });
}
