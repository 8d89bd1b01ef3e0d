// UCX instantiates its memory-domain suites by component name, from a fixed list.
#include <uct/test_md.cc>

// The plugin's domains or, in a process without it, those that serve the built-in srd.
static std::vector<test_md_param> srd_domains()
{
    auto plugin = test_md::enum_mds("srd");
    return plugin.empty() ? test_md::enum_mds("ib") : plugin;
}

#define INSTANTIATE_SRD_MD_SUITE(suite) INSTANTIATE_TEST_SUITE_P(srd, suite, testing::ValuesIn(srd_domains()))

INSTANTIATE_SRD_MD_SUITE(test_md);
INSTANTIATE_SRD_MD_SUITE(test_md_fork);
INSTANTIATE_SRD_MD_SUITE(test_md_memlock_limit);
INSTANTIATE_SRD_MD_SUITE(test_md_non_blocking);
