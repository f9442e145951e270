#include "bindings/framing.h"

#include <cstring>
#include <string>

namespace kvxferd {
namespace framing {

struct Prefix {
  uint32_t length;
  uint32_t length_crc, body_crc;  // only where messages are checked
};

size_t prefix_bytes(bool checked) { return checked ? sizeof(Prefix) : sizeof(Prefix::length); }

struct Damaged : std::runtime_error {
  Damaged() : runtime_error("a message was damaged on its way") {}
};
struct Oversized : std::runtime_error {
  using runtime_error::runtime_error;
};

// zlib's, through Python, so that a build needs no further library.
uint32_t crc32(const py::bytes& data) {
  static const py::handle function = py::getattr(py::module_::import("zlib"), "crc32").release();
  return PyLong_AsUnsignedLong(call_with(function, data).ptr());
}

uint32_t crc32(uint32_t length) {
  return crc32(py::bytes(reinterpret_cast<const char*>(&length), sizeof length));
}

class Splitter {
 public:
  explicit Splitter(size_t bytes_max) : bytes_max_(bytes_max) {}

  void feed(const py::bytes& data) { buffer_ += std::string_view(data); }

  // The next whole message's body. One at a time, since a message may turn `checked` on.
  std::optional<py::bytes> take() {
    const size_t start = prefix_bytes(checked), left = buffer_.size() - taken_;
    if (left < start) return drop_taken();
    Prefix prefix{};
    std::memcpy(&prefix, buffer_.data() + taken_, start);
    if (checked && prefix.length_crc != crc32(prefix.length)) throw Damaged();
    if (prefix.length > bytes_max_) {
      throw Oversized("a message of " + std::to_string(prefix.length) +
                      " bytes is over the limit of " + std::to_string(bytes_max_));
    }
    if (left - start < prefix.length) return drop_taken();
    py::bytes body(buffer_.data() + taken_ + start, prefix.length);
    if (checked && prefix.body_crc != crc32(body)) throw Damaged();
    taken_ += start + prefix.length;
    return body;
  }

  bool checked = false;

 private:
  // Into a new string, so that an idle connection keeps no room from its largest message.
  std::nullopt_t drop_taken() {
    if (taken_ > 0) buffer_.substr(std::exchange(taken_, 0)).swap(buffer_);
    return std::nullopt;
  }

  const size_t bytes_max_;
  std::string buffer_;
  size_t taken_ = 0;
};

}  // namespace framing

void MessageWriter::write(const py::object& message) {
  const py::bytes body = call_with(encode_, message);
  if (!out_) return;
  const std::string_view text = body;
  if (text.size() > UINT32_MAX) throw std::length_error("a message is too long");
  framing::Prefix prefix{static_cast<uint32_t>(text.size()), 0, 0};
  if (checked) prefix = {prefix.length, framing::crc32(prefix.length), framing::crc32(body)};
  const size_t at = out_->size(), start = framing::prefix_bytes(checked);
  if (PyByteArray_Resize(out_->ptr(), at + start + text.size()) != 0) throw py::error_already_set();
  char* const end = PyByteArray_AS_STRING(out_->ptr()) + at;
  std::memcpy(end, &prefix, start);
  std::memcpy(end + start, text.data(), text.size());
  if (notify_) std::exchange(notify_, {})();
}

void bind_framing(py::module_& m) {
  py::register_local_exception<framing::Damaged>(m, "DamagedMessageError");
  py::register_local_exception<framing::Oversized>(m, "OversizedMessageError");
  py::class_<MessageWriter>(m, "MessageWriter")
      .def(py::init<py::bytearray, ToBytes>(), "out"_a, "encode"_a)
      .def("write", &MessageWriter::write, "message"_a)
      .def("on_next_write", &MessageWriter::on_next_write, "notify"_a)
      .def("stop", &MessageWriter::stop)
      .def_readwrite("checked", &MessageWriter::checked);
  py::class_<framing::Splitter>(m, "MessageSplitter")
      .def(py::init<size_t>(), "bytes_max"_a)
      .def("feed", &framing::Splitter::feed, "data"_a)
      .def("take", &framing::Splitter::take)
      .def_readwrite("checked", &framing::Splitter::checked);
}

}  // namespace kvxferd
