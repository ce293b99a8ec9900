# With stacks.cpp and not the whole agent, so that the fuzzer's build is half as long.
add_library(fuzz-targets STATIC links.cpp messages.cpp parcels.cpp push.cpp records.cpp streams.cpp
                                ${PROJECT_SOURCE_DIR}/src/shoal/agent/stacks.cpp)
target_link_libraries(fuzz-targets PUBLIC shoal_rpc shoal_transfer shoal_warnings)

# `make fuzz` builds this, with clang.
add_executable(fuzzer EXCLUDE_FROM_ALL libfuzzer.cpp)
target_link_libraries(fuzzer PRIVATE fuzz-targets)
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)

add_executable(fuzz-tests findings_test.cpp mutations_test.cpp)
target_link_libraries(fuzz-tests PRIVATE fuzz-targets GTest::gtest_main)
gtest_discover_tests(fuzz-tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 PROPERTIES TIMEOUT 900)
