// The signals that an agent sends. SIGUSR1, SIGUSR2 and SIGALRM belong to the user.
#pragma once

#include <csignal>
#include <string_view>

namespace shoal::recorder {

// The process appends to its stack file: its Python stacks, as faulthandler writes them; then one of the
// two GIL lines; and, if its main thread gets to run Python, its asyncio tasks and the last line.
inline int stack_signal() { return SIGRTMIN + 13; }
inline constexpr std::string_view kHoldsGil = "Holds the GIL";
inline constexpr std::string_view kLacksGil = "Lacks the GIL";
inline constexpr std::string_view kRunsPython = "Runs Python";

// A worker that is being stopped gives up its call, to run its shutdown hook.
inline int interrupt_signal() { return SIGRTMIN + 14; }

}  // namespace shoal::recorder
