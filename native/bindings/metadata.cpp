// The metadata views. Tensors are held as Python objects and never read, so nothing here links
// to torch or waits for a device.
#include <array>
#include <limits>
#include <string>

#include "bindings/common.h"
#include "shm/dp_metadata.h"

namespace kvxferd {
namespace {

struct TensorField {
  const char* name;
  int dimensions;  // of a tensor of integers, or kAnyTensor
};
constexpr int kAnyTensor = 0;
constexpr size_t kHostLengthsMax = size_t{1} << 20;

// One length per sequence, or prefix sums with a leading 0: engines differ. Shared, so that a
// tensor over them can outlive the view. They are never resized, which would move them.
using HostLengths = std::shared_ptr<std::vector<int32_t>>;

void check_sizes(const std::string& name, const std::vector<int32_t>& list,
                 const std::string& other_name, const std::vector<int32_t>& other) {
  if (list.empty() || other.empty() || list.size() == other.size()) return;
  throw py::value_error(name + " has " + std::to_string(list.size()) + " entries, but " +
                        other_name + " has " + std::to_string(other.size()));
}

[[noreturn]] void refuse(const std::string& name, const std::string& wanted, py::handle value) {
  const auto brief = py::module_::import("reprlib").attr("repr")(value).cast<std::string>();
  throw py::value_error(name + " must be " + wanted + ", not " + brief);
}

// A tensor may have no values to give: a sparse one, or one on the meta device.
py::object listed(const char* name, const py::object& tensor) {
  try {
    return tensor.attr("tolist")();
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_RuntimeError) && !error.matches(PyExc_TypeError)) throw;
    refuse(name, "a list of integers", tensor);
  }
}

// Hands out a constructor's keywords, checked. None stands for one that was not given.
class Keywords {
 public:
  explicit Keywords(const py::kwargs& given) : left_(given.attr("copy")()) {}

  py::object take(const char* name) { return left_.attr("pop")(name, py::none()); }

  bool take_flag(const char* name) {
    const py::object value = take(name);
    if (!value.is_none() && !PyBool_Check(value.ptr())) refuse(name, "True or False", value);
    return value.ptr() == Py_True;
  }

  py::object take_tensor(const TensorField& field) {
    py::object value = take(field.name);
    if (value.is_none()) return value;
    for (const char* attribute : {"__dlpack__", "ndim", "dtype"}) {
      if (!py::hasattr(value, attribute)) refuse(field.name, "a tensor or None", value);
    }
    if (field.dimensions == kAnyTensor) return value;
    const std::string dtype = py::str(value.attr("dtype"));
    const std::string found = py::str(value.attr("ndim"));
    const std::string wanted = std::to_string(field.dimensions);
    if (found != wanted || !(dtype.ends_with("int32") || dtype.ends_with("int64"))) {
      throw py::value_error(std::string(field.name) + " must be a " + wanted +
                            "-D tensor of int32 or int64, not a " + found + "-D one of " + dtype);
    }
    return value;
  }

  std::vector<int32_t> take_integers(const char* name, size_t size_max,
                                     int32_t high = std::numeric_limits<int32_t>::max()) {
    py::object value = take(name);
    if (value.is_none()) return {};
    if (py::hasattr(value, "tolist")) value = listed(name, value);
    if (!PyList_Check(value.ptr()) && !PyTuple_Check(value.ptr()) && !PyRange_Check(value.ptr())) {
      refuse(name, "a list of integers", value);
    }
    // A range too long to have a size gives -1.
    if (static_cast<size_t>(PyObject_Size(value.ptr())) > size_max) {
      PyErr_Clear();
      refuse(name, "a list of at most " + std::to_string(size_max) + " integers", value);
    }
    std::vector<int32_t> numbers;
    for (const py::handle item : py::tuple(value)) {
      // True is a flag but no count. An integer that overflows is clipped, and so refused too.
      const bool integer = PyIndex_Check(item.ptr()) && (high == 1 || !PyBool_Check(item.ptr()));
      const Py_ssize_t number = integer ? PyNumber_AsSsize_t(item.ptr(), nullptr) : -1;
      if (number < 0 || number > high) {
        PyErr_Clear();
        refuse(name + ("[" + std::to_string(numbers.size()) + "]"),
               "an integer from 0 to " + std::to_string(high), item);
      }
      numbers.push_back(static_cast<int32_t>(number));
    }
    return numbers;
  }

  // Newer xLLM has another name for each list of counts.
  std::vector<int32_t> take_counts(const char* name, const char* older_name) {
    const std::vector<int32_t> counts = take_integers(name, kDpRanksMax);
    const std::vector<int32_t> older = take_integers(older_name, kDpRanksMax);
    if (!counts.empty() && !older.empty() && counts != older) {
      throw py::value_error(std::string(name) + " and " + older_name +
                            " name one list, but differ");
    }
    return counts.empty() ? older : counts;
  }

  HostLengths take_lengths(const char* name) {
    return std::make_shared<std::vector<int32_t>>(take_integers(name, kHostLengthsMax));
  }

  void refuse_the_rest() const {
    if (left_.empty()) return;
    const std::string name = py::repr(left_.begin()->first);
    std::string message = "unexpected keyword " + name;
    if (name == "'dp_token_counts'") {
      message += ": pass raw_dp_global_token_nums or dp_global_token_nums";
    } else if (name.ends_with("_seq_lens_host'")) {
      message += ": host lengths are passed as *_host_values";
    }
    throw py::type_error(message);
  }

 private:
  py::dict left_;
};

// In both views `held` has every Python object, starting with those of kTensors in their order.
struct ExpandedView {
  static constexpr auto kTensors = std::to_array<TensorField>({
      {"kv_seq_lens", 1},
      {"block_table", 2},
      {"paged_kv_indptr", 1},
      {"paged_kv_indices", 1},
      {"paged_kv_last_page_len", 1},
      {"paged_attention_tiling_data", kAnyTensor},
  });
  static constexpr auto kOtherKeywords =
      "enabled: bool = False, kv_seq_lens_host_values: collections.abc.Sequence[int] | None = None";

  explicit ExpandedView(const py::kwargs& given) {
    Keywords keywords(given);
    for (const TensorField& field : kTensors) held.push_back(keywords.take_tensor(field));
    enabled = keywords.take_flag("enabled");
    kv_lengths = keywords.take_lengths("kv_seq_lens_host_values");
    keywords.refuse_the_rest();
  }

  std::vector<py::object> held;
  bool enabled;
  HostLengths kv_lengths;
};

struct AttentionView {
  static constexpr auto kTensors = std::to_array<TensorField>({
      {"slot_mapping", 1},
      {"paged_kv_indptr", 1},
      {"paged_kv_indices", 1},
      {"paged_kv_last_page_len", 1},
      {"qo_indptr", 1},
      {"q_cu_seq_lens", 1},
      {"kv_cu_seq_lens", 1},
      {"block_table", 2},
      {"kv_seq_lens", 1},
      {"q_seq_lens", 1},
      {"linear_state_indices", 1},
      {"linear_state_write_indices", 1},
      {"has_initial_state", kAnyTensor},
  });
  static constexpr auto kOtherKeywords =
      "kv_split_size: int | None = None, "
      "multi_block_tables: collections.abc.Sequence[typing.Any] | None = None, "
      "kv_seq_lens_host_values: collections.abc.Sequence[int] | None = None, "
      "q_seq_lens_host_values: collections.abc.Sequence[int] | None = None, "
      "raw_dp_global_token_nums: collections.abc.Sequence[int] | None = None, "
      "dp_global_token_nums: collections.abc.Sequence[int] | None = None, "
      "raw_dp_execution_token_counts: collections.abc.Sequence[int] | None = None, "
      "dp_execution_token_counts: collections.abc.Sequence[int] | None = None, "
      "dp_is_decode: collections.abc.Sequence[int] | None = None, expanded_decode_metadata: "
      "ExpandedDecodeMetadataView | None = None, "
      "is_prefill: bool = False, is_chunked_prefill: bool = False";

  explicit AttentionView(const py::kwargs& given) {
    Keywords keywords(given);
    for (const TensorField& field : kTensors) held.push_back(keywords.take_tensor(field));
    // These two stay as they were given. A step judges them.
    held.push_back(keywords.take("kv_split_size"));
    held.push_back(keywords.take("multi_block_tables"));
    py::object expanded = keywords.take("expanded_decode_metadata");
    if (expanded.is_none()) expanded = py::type::of<ExpandedView>()();
    if (!py::isinstance<ExpandedView>(expanded)) {
      refuse("expanded_decode_metadata", "an ExpandedDecodeMetadataView or None", expanded);
    }
    held.push_back(expanded);
    kv_lengths = keywords.take_lengths("kv_seq_lens_host_values");
    q_lengths = keywords.take_lengths("q_seq_lens_host_values");
    raw_tokens = keywords.take_counts("raw_dp_execution_token_counts", "raw_dp_global_token_nums");
    padded_tokens = keywords.take_counts("dp_execution_token_counts", "dp_global_token_nums");
    is_decode = keywords.take_integers("dp_is_decode", kDpRanksMax, 1);
    is_prefill = keywords.take_flag("is_prefill");
    is_chunked_prefill = keywords.take_flag("is_chunked_prefill");
    keywords.refuse_the_rest();
    check_sizes("q_seq_lens_host_values", *q_lengths, "kv_seq_lens_host_values", *kv_lengths);
    check_sizes("dp_global_token_nums", padded_tokens, "raw_dp_global_token_nums", raw_tokens);
    check_sizes("dp_is_decode", is_decode, "raw_dp_global_token_nums", raw_tokens);
    check_sizes("dp_is_decode", is_decode, "dp_global_token_nums", padded_tokens);
  }

  std::vector<py::object> held;
  HostLengths kv_lengths, q_lengths;
  // Each is empty or has one entry per data-parallel rank. An idle rank has 0 raw tokens.
  std::vector<int32_t> raw_tokens, padded_tokens, is_decode;
  bool is_prefill, is_chunked_prefill;
};

// What a host tensor keeps alive. The view would not do: it also holds the device's tensors.
struct LengthsBuffer {
  HostLengths lengths;
};

py::object host_tensor(const HostLengths& lengths) {
  if (lengths->empty()) return py::none();
  const auto torch = py::module_::import("torch");
  return torch.attr("frombuffer")(LengthsBuffer{lengths}, py::arg("dtype") = torch.attr("int32"));
}

// A held tensor may refer back to its view, and only the collector can free such a cycle.
template <typename View>
void make_collectable(PyHeapTypeObject* heap_type) {
  PyTypeObject& type = heap_type->ht_type;
  type.tp_flags |= Py_TPFLAGS_HAVE_GC;
  type.tp_traverse = [](PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (!py::detail::is_holder_constructed(self)) return 0;
    for (const py::object& object : py::handle(self).cast<View&>().held) Py_VISIT(object.ptr());
    return 0;
  };
  type.tp_clear = [](PyObject* self) {
    if (!py::detail::is_holder_constructed(self)) return 0;
    for (py::object& object : py::handle(self).cast<View&>().held) object = py::none();
    return 0;
  };
}

// These two write their own signatures for the stub. pybind11 would say only Any and **kwargs.
template <typename View>
void def_held(py::class_<View>& view, const char* name, size_t index, const std::string& type) {
  py::options options;
  options.disable_function_signatures();
  const std::string signature = "(self) -> " + type;
  const auto get = [index](const View& v) { return v.held[index]; };
  view.def_property_readonly(name, py::cpp_function(get, signature.c_str()));
}

template <typename View>
py::class_<View> bind_view(py::module_& m, const char* name) {
  py::class_<View> view(m, name, py::is_final(), py::custom_type_setup(&make_collectable<View>));
  std::string signature = "__init__(self, *, ";
  for (size_t i = 0; const TensorField& field : View::kTensors) {
    def_held(view, field.name, i++, "typing.Any");
    signature += field.name + std::string(": typing.Any = None, ");
  }
  signature += View::kOtherKeywords + std::string(") -> None");
  py::options options;
  options.disable_function_signatures();
  view.def(py::init<const py::kwargs&>(), signature.c_str());
  return view;
}

}  // namespace

void bind_metadata(py::module_& m) {
  py::class_<LengthsBuffer>(m, "_LengthsBuffer", py::buffer_protocol())
      .def_buffer([](LengthsBuffer& buffer) {
        return py::buffer_info(buffer.lengths->data(), std::ssize(*buffer.lengths));
      });
  bind_view<ExpandedView>(m, "ExpandedDecodeMetadataView")
      .def_readonly("enabled", &ExpandedView::enabled)
      .def_property_readonly("kv_seq_lens_host",
                             [](const ExpandedView& v) { return host_tensor(v.kv_lengths); })
      .def_property_readonly("kv_seq_lens_host_values",
                             [](const ExpandedView& v) { return *v.kv_lengths; });
  using View = const AttentionView&;
  auto view = bind_view<AttentionView>(m, "AttentionMetadataView");
  const size_t at = AttentionView::kTensors.size();
  def_held(view, "kv_split_size", at, "int | None");
  def_held(view, "multi_block_tables", at + 1, "collections.abc.Sequence[typing.Any] | None");
  def_held(view, "expanded_decode_metadata", at + 2, "ExpandedDecodeMetadataView");
  const auto dp_tokens = [](View v) {
    return v.raw_tokens.empty() ? v.padded_tokens : v.raw_tokens;
  };
  view.def_property_readonly("kv_seq_lens_host", [](View v) { return host_tensor(v.kv_lengths); })
      .def_property_readonly("kv_seq_lens_host_values", [](View v) { return *v.kv_lengths; })
      .def_property_readonly("q_seq_lens_host", [](View v) { return host_tensor(v.q_lengths); })
      .def_property_readonly("dp_token_counts", dp_tokens)
      .def_readonly("raw_dp_execution_token_counts", &AttentionView::raw_tokens)
      .def_readonly("dp_execution_token_counts", &AttentionView::padded_tokens)
      .def_readonly("dp_is_decode", &AttentionView::is_decode)
      .def_readonly("is_prefill", &AttentionView::is_prefill)
      .def_readonly("is_chunked_prefill", &AttentionView::is_chunked_prefill);
}

}  // namespace kvxferd
