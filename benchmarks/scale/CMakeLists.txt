# Linked statically, ten thousand of them start sooner and take less memory.
add_executable(simulated-worker simulated_worker.cpp)
target_link_libraries(simulated-worker PRIVATE shoal_rpc shoal_warnings)
target_link_options(simulated-worker PRIVATE -static -Wl,--gc-sections,--wrap=pthread_create)

add_library(no-reserving MODULE no_reserving.cpp)
target_link_libraries(no-reserving PRIVATE shoal_warnings)

add_custom_target(simulation DEPENDS simulated-worker no-reserving)
