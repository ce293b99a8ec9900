find_package(GTest REQUIRED)
include(GoogleTest)

add_executable(test-worker test_worker.cpp)
target_link_libraries(test-worker PRIVATE shoal_rpc shoal_warnings)

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(core-tests ${sources})
target_link_libraries(core-tests PRIVATE shoal_agent shoal_transfer shoal_warnings GTest::gtest_main)
target_compile_definitions(core-tests PRIVATE AGENT_PROGRAM="$<TARGET_FILE:shoal-agent>"
                                              WORKER_PROGRAM="$<TARGET_FILE:test-worker>")
add_dependencies(core-tests shoal-agent test-worker)

# A sanitizer's report from the agent or a worker shows only in the output that they share with the test.
gtest_discover_tests(core-tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                     PROPERTIES TIMEOUT 900 FAIL_REGULAR_EXPRESSION "Sanitizer|runtime error:")

# The parsers' faults are for ASan and UBSan to find.
if(NOT SHOAL_SANITIZE STREQUAL "thread")
  add_subdirectory(fuzz)
endif()
