// Connections between hosts. Nothing here waits: _net/connection.py does that.

#include <array>

#include "bindings/bindings.h"
#include "shoal/sys/tls_session.h"

namespace shoal::bindings {
namespace {

using PyTls = ProcessLocal<std::unique_ptr<sys::TlsSession>>;

sys::LinkKey to_key(const nb::bytes& secret, bool is_caller) {
  if (secret.size() == 0) return {};
  return {.secret = to_string(secret), .is_caller = is_caller, .library = sys::Libssl::load().paths()};
}

// As a socket that does not block would.
std::size_t bytes_or_raise(const sys::TlsSession& session, sys::Moved moved) {
  if (moved.error == 0) return moved.bytes;
  if (moved.error == EBADMSG) {
    PyErr_SetString(PyExc_ConnectionAbortedError, session.trouble().c_str());
  } else {
    errno = moved.error;
    PyErr_SetFromErrno(PyExc_OSError);
  }
  throw nb::python_error();
}

template <auto Move, int Access>
std::size_t move_bytes(const PyTls& self, const Any& buffer) {
  Py_buffer view{};
  if (PyObject_GetBuffer(buffer.ptr(), &view, Access) != 0) throw nb::python_error();
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> held(&view, PyBuffer_Release);
  const std::array parts{iovec{view.buf, static_cast<std::size_t>(view.len)}};
  sys::TlsSession& session = *self.get();
  return bytes_or_raise(session, copy_bytes(parts[0].iov_len, [&] { return (session.*Move)(parts); }));
}

}  // namespace

sys::Socket to_socket(const PySocket& detached) {
  const auto& [descriptor, key, is_caller] = detached;
  return {sys::Fd(descriptor), to_key(key, is_caller)};
}

void bind_links(nb::module_& module) {
  using sys::TlsSession;
  module.def("load_libssl", [] { sys::Libssl::load(); });
  nb::class_<PyTls>(module, "TlsSession")
      .def(
          "__init__",
          [](PyTls* self, int socket, const nb::bytes& key, bool is_caller) {
            if (key.size() == 0) throw nb::value_error("a TLS session needs a key");
            new (self) PyTls(std::make_unique<TlsSession>(socket, to_key(key, is_caller)));
          },
          "socket"_a, "key"_a, "is_caller"_a)
      .def("send", move_bytes<&TlsSession::send, PyBUF_SIMPLE>,
           "How many bytes it took. Raises BlockingIOError if none.")
      .def("receive", move_bytes<&TlsSession::receive, PyBUF_WRITABLE>,
           "How many bytes came, which is 0 at the end. Raises BlockingIOError if none has yet.")
      .def(
          "flush",
          [](const PyTls& self) {
            TlsSession& session = *self.get();
            if (const sys::Moved moved = session.send({}); moved.failed) bytes_or_raise(session, moved);
            return session.is_established() && !session.has_unsent();
          },
          "Whether the handshake is over, and the kernel has taken everything.")
      .def_prop_ro("has_unsent", [](const PyTls& self) { return self.get()->has_unsent(); })
      .def_prop_ro("has_unread", [](const PyTls& self) { return self.get()->has_unread(); })
      .def("let_go", [](const PyTls& self) {
        if (self.is_ours()) self.get()->let_go();
      });
}

}  // namespace shoal::bindings
