#pragma once

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shoal/base/noncopyable.h"
#include "shoal/memory/blob.h"
#include "shoal/sys/poller.h"
#include "shoal/sys/stream.h"

namespace shoal::wire {

class Mirror;

// A blob, as every host knows it.
struct BlobName {
  std::uint32_t host = 0;       // that made it
  std::uint32_t is_shared = 0;  // many hosts are expected to read it
  std::uint64_t number = 0;
  std::uint64_t size = 0;
};

// A part of another host's blob that is wanted here.
struct PartRequest {
  BlobName blob;
  memory::Extent part;
  bool by_tree = false;              // it may be asked of the parent
  std::shared_ptr<Mirror> mirror{};  // that it is for, unless it only passes through
  // Where the bytes go. Throws an Error if there is no memory for them.
  std::function<memory::View()> room;
  memory::Fetched done;
};

// A connection between two object managers. Either end asks for parts of blobs, and the bytes go straight
// from one arena into the other. It never blocks. One thread at a time. Make it with std::make_shared.
class BulkConnection : public std::enable_shared_from_this<BulkConnection> {
 public:
  // Takes the part's bytes, or no bytes if they cannot be had.
  using Answer = std::function<void(memory::View bytes)>;

  class Owner : public Interface {
   public:
    [[nodiscard]] virtual std::uint32_t own_host() const = 0;
    // This host's blob with that number, or an empty one.
    virtual memory::Blob find(std::uint64_t number) = 0;
    // The other end wants a part of a third host's blob.
    virtual void forward(const BlobName& blob, memory::Extent part, Answer answer) = 0;
    virtual void on_refused(std::uint32_t host, PartRequest request) = 0;
  };

  // `patience` is how long the other host may be silent while it owes an answer.
  BulkConnection(Owner& owner, std::uint32_t host, sys::Socket socket, Duration patience);

  // Not once it is closing.
  void ask(PartRequest request);
  // Each end says that it will ask no more, and goes on answering. So no question is ever cut off.
  void begin_closing();
  // Reads and writes some. Throws an Error if the connection is broken.
  void move();
  // Throws an Error once the patience has run out.
  void check_for_silence() const;
  // All that was asked for and has not come.
  std::vector<PartRequest> take_unanswered();

  [[nodiscard]] bool is_owed() const { return !asked_.empty() || (is_closing_ && !has_last_question_); }
  [[nodiscard]] bool is_idle() const { return asked_.empty() && !owes_answers() && !has_unsent(); }
  [[nodiscard]] bool is_closing() const { return is_closing_; }
  [[nodiscard]] bool has_closed() const { return has_last_question_ && is_idle(); }
  // Its bytes were changed on their way.
  [[nodiscard]] bool is_damaged() const { return !stream_.trouble().empty(); }
  [[nodiscard]] Time last_used() const { return last_used_; }
  [[nodiscard]] int fd() const { return stream_.fd(); }
  void watch(sys::Poller& poller) const;

 private:
  enum class Kind : std::uint8_t { kQuestion, kBytes, kRefusal, kNoMoreQuestions };

  struct Header {
    Kind kind = Kind::kQuestion;
    std::array<std::uint8_t, 7> unused{};  // it is sent as it is, so it may have no padding
    std::uint64_t question = 0;
    BlobName blob{};
    memory::Extent part{};
  };

  struct Message {
    Header header{};
    memory::View body{};
    std::size_t moved = 0;  // of both together

    [[nodiscard]] bool is_whole() const { return moved == sizeof header + body.bytes.size(); }
  };

  // The other end's questions about one third host's blobs. That host may be frozen, so each has its own.
  struct Forwarding {
    std::deque<Header> waiting{};
    std::uint64_t bytes = 0;  // that the owner was asked for, and that have not left
  };

  static Message answer_to(Header question, memory::View bytes);

  [[nodiscard]] bool owes_answers() const { return !forwarding_.empty(); }
  [[nodiscard]] bool has_unsent() const;
  // These return false if they would block.
  bool transfer(Message& message, bool sends);
  bool send_one();
  bool receive_one();
  std::optional<Message> next_to_send();
  void take_header();
  void take_answer(const Header& header);
  void forward_some();

  Owner* owner_;
  std::uint32_t host_;
  sys::Stream stream_;
  Duration patience_;
  std::map<std::uint64_t, PartRequest> asked_;
  std::uint64_t last_question_ = 0;
  std::deque<Header> questions_;  // not yet sent

  // The other end's questions, about this host's blobs and about others'.
  std::deque<Header> owed_;
  std::map<std::uint32_t, Forwarding> forwarding_;
  std::deque<Message> forwarded_;

  std::optional<Message> sending_;
  Message receiving_;
  std::string trouble_;  // with the part that is being received
  Time last_used_ = Clock::now();
  bool forwarded_go_next_ = false;
  bool is_closing_ = false;
  bool has_last_question_ = false;  // of the other end's
};

}  // namespace shoal::wire
