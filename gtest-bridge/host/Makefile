# Builds UCX's gtest program. Runs in the cache directory, beside tree/, ucx/ and a copy of cases/.
# UCX's own rules compile three times as many files, and parse the same headers for each.
suite := tree/test/gtest

without_srd := test_atomic_key_reg_rdma_mem_type test_device test_mem test_mm test_sockaddr test_tag \
  test_ucp_device test_ucp_dt test_ucp_mem_type test_ucp_proto_mock test_ucp_tag_offload test_ucp_tls
included_by_cases := test_md
upstream := \
  $(filter-out $(foreach name,$(without_srd) $(included_by_cases),%/$(name).cc), \
    $(wildcard $(suite)/ucp/*.cc $(suite)/uct/*.cc $(suite)/uct/v2/*.cc)) \
  $(patsubst %,$(suite)/uct/ib/test_%.cc,cq_moderation ib ib_pkey ib_xfer srd) \
  $(patsubst %,$(suite)/common/%.cc,main mem_buffer test test_helpers test_perf)
googletest := $(filter-out %_main.cc,$(wildcard $(suite)/common/googletest/*.cc))
objects = $(patsubst %.cc,objects/%.o,$1)

CPPFLAGS := -DHAVE_CONFIG_H -Itree -Itree/src -Itree/test -I$(suite) -I$(VERBS)/include
CXXFLAGS := -std=c++11 -O0 -w -fopenmp
libraries := $(CURDIR)/ucx/lib $(CURDIR)/ucx/lib/ucx $(VERBS)/lib

# RPATH, unlike RUNPATH, wins over another UCX in LD_LIBRARY_PATH.
gtest: $(call objects,$(upstream) $(googletest) $(wildcard cases/*.cc))
	$(CXX) $(CXXFLAGS) -o $@ $^ tree/src/tools/perf/lib/.libs/libucxperf.a \
	  -Wl,--disable-new-dtags,--dynamic-list-data $(foreach dir,$(libraries),-L$(dir) -Wl,-rpath,$(dir)) \
	  -lucp -luct_ib -luct -lucs -lucm -libverbs -lefa -ldl

objects/%.o: %.cc objects/common.h.gch
	@mkdir -p $(@D)
	$(CXX) $(CPPFLAGS) $(CXXFLAGS) $(extra) -MMD -c -o $@ $< $(then)

objects/common.h.gch:
	@mkdir -p $(@D)
	printf '#include <%s>\n' config.h common/test.h >objects/common.h
	$(CXX) $(CPPFLAGS) $(CXXFLAGS) -x c++-header -o $@ objects/common.h

$(call objects,$(upstream) $(wildcard cases/*.cc)): extra := -include objects/common.h
# Filling and checking buffers is most of the time of the transfer cases.
$(call objects,$(suite)/common/mem_buffer.cc): extra := -O2
# Makes way for cases/overrides.cc.
$(call objects,$(addprefix $(suite)/,common/test_helpers.cc uct/uct_test.cc ucp/test_ucp_tag.cc)): \
  then = && objcopy --weaken $@

-include $(wildcard objects/cases/*.d)
