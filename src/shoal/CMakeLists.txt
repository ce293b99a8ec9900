# Each folder is a library that may use only those above it.
function(shoal_layer name)
  file(GLOB sources CONFIGURE_DEPENDS ${name}/*.cpp)
  add_library(shoal_${name} STATIC ${sources})
  target_include_directories(shoal_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(shoal_${name} PUBLIC ${ARGN} PRIVATE shoal_warnings)
endfunction()

shoal_layer(base)
shoal_layer(sys shoal_base Threads::Threads)
shoal_layer(layout shoal_base)
shoal_layer(memory shoal_sys shoal_layout)
shoal_layer(wire shoal_memory)
shoal_layer(recorder shoal_sys)
shoal_layer(rpc shoal_wire shoal_recorder)

add_executable(shoal-agent agent/agent.cpp agent/main.cpp)
target_link_libraries(shoal-agent PRIVATE shoal_rpc shoal_warnings)
