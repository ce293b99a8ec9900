#include "shoal/agent/fetch_requests.h"

#include <sstream>

namespace shoal::agent {

bool FetchRequests::take(const std::string& question, Time now) {
  std::istringstream words(question);
  std::string verb;
  Fetch fetch;
  if (!(words >> verb >> fetch.suffix >> fetch.tail_bytes) || verb != "fetch") return false;
  for (rpc::WorkerId worker = 0; words >> worker;) fetch.workers.push_back(worker);
  // One that is under way would not bring what has been recorded since it began.
  std::erase_if(open_, [&](const Request& request) {
    if (request.question == question) remotes_->end_fetch(request.number);
    return request.question == question;
  });
  open_.push_back({.question = question,
                   .number = remotes_->fetch(std::move(fetch), now),
                   .next_sign_of_life = now + limits::kHousekeeping});
  return true;
}

void FetchRequests::act(Time now) {
  std::erase_if(open_, [&](Request& request) {
    if (remotes_->has_fetched(request.number))
      control_->answer(request.question, remotes_->outcome_of_fetch(request.number).text());
    if (!control_->is_asked(request.question)) {
      remotes_->end_fetch(request.number);
      return true;
    }
    if (now >= request.next_sign_of_life) {
      control_->ask_for_patience(request.question);
      request.next_sign_of_life = now + limits::kHousekeeping;
    }
    return false;
  });
}

}  // namespace shoal::agent
