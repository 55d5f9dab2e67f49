// The host's part of a step, in one call: it checks each tensor that the step will touch, and
// writes its address into its row. mmopt/plan/guard.py says what goes in and what comes out.
//
// The guard keeps addresses and fingerprints, and no references, so state that the user drops or
// offloads is freed at once.
#include "guard/guard.h"

#include <unordered_map>

#include "guard/options.h"
#include "guard/tensors.h"
#include "layout.h"

namespace mmopt {
namespace {

constexpr int kFloat32 = dlpack::kFloat << 8 | 32, kFloat64 = dlpack::kFloat << 8 | 64;
constexpr int kInState = Need::kRule | Need::kMaster | Need::kAverage | Need::kSlow;

// Negative for a dtype that no kernel takes.
int64_t format_of(const dlpack::Tensor& tensor) {
  if (tensor.dtype() == kFloat32) return Format::kFloat32;
  if (tensor.dtype() == (dlpack::kFloat << 8 | 16)) return Format::kFloat16;
  return tensor.code == dlpack::kBfloat ? Format::kBfloat16 : -1;
}

template <class T>
T* table(py::handle args, const char* name) {
  return static_cast<T*>(py::buffer(args.attr(name)).request().ptr);
}

inline py::handle item(py::handle list, Py_ssize_t index) {
  if (index >= PyList_GET_SIZE(list.ptr()))
    throw py::index_error("a step's lists differ in length");
  return PyList_GET_ITEM(list.ptr(), index);
}

// Null for None.
py::object optional_list(py::object list) { return list.is_none() ? py::object() : py::list(list); }

class Guard {
 public:
  Guard(py::handle spec, const py::list& params)
      : module_(py::module_::import("mmopt.plan.guard")),
        result_type_(module_.attr("GuardResult")),
        args_(spec.attr("args")),
        numbers_(table<Number>(args_, "numbers")),
        models_(table<ModelArgs>(args_, "models")),
        rows_(table<int64_t>(args_, "rows")),
        row_words_(args_.attr("rows").attr("shape")[py::int_(1)].cast<int64_t>()),
        model_count_(py::len(args_.attr("models"))),
        option_starts_(spec.attr("option_starts").cast<std::vector<size_t>>()) {
    option_starts_.push_back(params.size());
    for (const py::handle reader : spec.attr("readers")) {
      readers_.push_back(&distinct_readers_.try_emplace(reader.ptr(), reader).first->second);
    }
    for (const py::handle kind : spec.attr("kinds")) {
      kinds_.push_back({kind.attr("fused").cast<bool>()});
      for (const py::handle entry : kind.attr("entries")) {
        const auto number = [&](const char* name) { return entry.attr(name).cast<int64_t>(); };
        kinds_.back().entries.push_back({entry.attr("key"), number("column"), number("code"),
                                         number("size"), number("serves"), number("format")});
      }
      most_entries_ = std::max(most_entries_, kinds_.back().entries.size());
    }
    checked_entries_.resize(params.size() * most_entries_);
    const py::list kind_of = spec.attr("kind_of"), visits = spec.attr("visits");
    for (size_t at = 0; at < params.size(); ++at) {
      Visit v{at, item(params, at)};
      positions_.push_back({v.param.ptr(), describe_param(v), item(kind_of, at).cast<int>(),
                            item(visits, at).cast<int>()});
      row(at).numel = v.numel;
    }
  }

  py::object read(py::handle inputs, int needs, bool checked) {
    const py::list params = inputs.attr("params"), options = inputs.attr("options");
    Walk walk{inputs.attr("state"), optional_list(inputs.attr("grads")),
              optional_list(inputs.attr("grad_rows")), needs, checked};
    if (!PyDict_Check(walk.state.ptr()))
      throw py::type_error("an optimizer's state must be a dict");
    if (params.size() != positions_.size() || !switches_hold(options)) return py::none();
    walk.grads = py::list(params.size());
    tensors_.rewind();
    spans_.clear(), stacked_.clear();
    for (size_t i = 0; i < model_count_; ++i) models_[i].has_grad = 0;

    int64_t number = 2;  // The columns of `Scaling` come first.
    for (size_t set = 0; set < readers_.size(); ++set) {
      const py::handle own = item(options, option_starts_[set]);
      const Number* rates = numbers_ + number;
      number = readers_[set]->read(own, numbers_, number, walk.on_device);
      walk.moves =
          needs & Need::kAnyRate || rates[Rates::kLr].value * rates[Rates::kLrFactor].value;
      for (size_t at = option_starts_[set]; at < option_starts_[set + 1]; ++at) {
        if (!item(options, at).is(own) || !visit(at, item(params, at), walk)) return py::none();
      }
    }
    // After the slow path there is another read, which sees all the state.
    const bool is_final = checked || (walk.suspects.empty() && walk.stateless.empty());
    return result_type_(walk.suspects, walk.stateless, is_final ? overlapping() : py::list(),
                        walk.grads, walk.state_tensors, walk.written, walk.on_device,
                        walk.mixed_grads);
  }

 private:
  struct Entry {
    py::object key;
    int64_t column, code, size, serves, format;
  };

  struct Kind {
    bool fused;
    std::vector<Entry> entries{};
  };

  // What the plan took a parameter for.
  struct Position {
    const PyObject* identity;
    int64_t layout;
    int kind, visits;
    int64_t checked_address = -1;
    bool has_checked_state = false;
  };

  struct Span {
    int64_t begin, end;
    size_t position;
  };

  // One call of `read`.
  struct Walk {
    py::object state, given_grads, grad_rows;
    int needs;
    bool checked, moves = false, mixed_grads = false;
    Py_ssize_t next_state = 0;
    py::list suspects{}, stateless{}, grads{}, state_tensors{}, written{}, on_device{};
  };

  // The position that is being read.
  struct Visit {
    size_t at;
    py::handle param;
    py::object local{};
    dlpack::Tensor layout{};
    int64_t numel = 0;
    bool plain = false, fused = false;
  };

  int64_t* cells(size_t at) { return rows_ + at * row_words_; }
  TensorRow& row(size_t at) { return *reinterpret_cast<TensorRow*>(cells(at)); }

  bool switches_hold(const py::list& options) {
    Fingerprint print;
    for (size_t set = 0; set < readers_.size(); ++set) {
      const py::handle own = item(options, option_starts_[set]);
      if (!PyDict_Check(own.ptr())) throw py::type_error("a parameter group must be a dict");
      readers_[set]->add_switches(own, print);
    }
    if (!switches_) switches_ = print.nonzero();
    return switches_ == print.nonzero();
  }

  // Returns a fingerprint of all that its launch class depends on.
  int64_t describe_param(Visit& v) {
    v.local = tensors_.local_of(v.param);
    if (!(v.plain = tensors_.describe(v.local, v.layout))) {
      return py::hash(module_.attr("describe")(v.param));
    }
    Fingerprint print;
    print.add(v.layout.device() << 24 | v.layout.dtype() << 1 | tensors_.is_sharded(v.param));
    for (int axis = 0; axis < v.layout.ndim; ++axis) {
      const int64_t size = v.layout.shape[axis];
      print.add(size ^ (size == 1 ? 0 : v.layout.strides[axis]) * 0x100000001B3);
    }
    v.numel = v.layout.numel();
    return print.nonzero();
  }

  // Returns false if the plan is outdated.
  bool visit(size_t at, py::handle param, Walk& walk) {
    const Position& position = positions_[at];
    if (position.identity != param.ptr()) return false;
    const py::object grad =
        walk.given_grads ? borrowed(item(walk.given_grads, at)) : tensors_.grad_of(param);
    const bool is_first = position.kind != Unplaced::kRepeated;
    const bool has_grad = !grad.is_none() && walk.needs & Need::kGrad && is_first;
    const int visits =
        is_first && !(walk.needs & Need::kOnlyWithGrad) ? position.visits & walk.needs : 0;
    PyList_SET_ITEM(walk.grads.ptr(), at, Py_NewRef(has_grad ? grad.ptr() : Py_None));
    row(at).grad = NoGrad::kIdle;
    return !(has_grad || visits) || read_tensor({at, param}, grad, has_grad, visits, walk);
  }

  // It is kept out of line, so that the loop over tensors with no gradient stays short.
  [[gnu::noinline]] bool read_tensor(Visit v, py::handle grad, bool has_grad, int visits,
                                     Walk& walk) {
    const Position& position = positions_[v.at];
    const bool trainable = !grad.is_none() || tensors_.requires_grad(v.param);
    if (describe_param(v) != position.layout) return false;
    if (position.kind == Unplaced::kFrozen) return !trainable;
    if (position.kind == Unplaced::kUnusable) {
      if (has_grad || visits & Need::kSync) walk.suspects.append(v.at);
      return true;
    }
    row(v.at).grad = has_grad ? 0 : trainable ? NoGrad::kTrainable : NoGrad::kFrozen;
    if (has_grad) models_[row(v.at).model].has_grad = 1;
    v.fused = kinds_[position.kind].fused;

    bool has_state = true;
    const int needs = has_grad ? walk.needs : walk.needs & ~Need::kRule;
    const bool sound = v.plain && (!has_grad || read_grad(v, grad, walk)) && read_param(v, needs);
    if (!sound || !read_state(v, needs, trainable, walk, has_state)) {
      // The `torch` backend takes whatever the slow path has let pass, such as sparse gradients.
      if (walk.checked && !v.fused) return true;
      (!has_state && needs & Need::kRule ? walk.stateless : walk.suspects).append(v.at);
    } else if (v.fused) {
      if (has_grad && needs & Need::kWritesGrad) mark_written(grad, walk);
      const bool moved = needs & Need::kRule || visits & (Need::kSync | Need::kSlow);
      if (moved && trainable && walk.moves) mark_written(v.param, walk);
    }
    return true;
  }

  int64_t operand(const Visit& v, const dlpack::Tensor& array, int64_t format, bool written) {
    const int64_t bytes = array.numel() * array.bits / 8, address = bytes ? array.address() : 0;
    if (written && bytes && v.fused) spans_.push_back({address, address + bytes, v.at});
    return address | format << kFormatShift;
  }

  bool read_param(const Visit& v, int needs) {
    if (!(needs & kInState)) return true;
    int64_t& checked = positions_[v.at].checked_address;
    if (checked != v.layout.address() && !tensors_.is_addressable(v.local, v.layout)) return false;
    checked = v.layout.address();
    if (v.fused) row(v.at).param = operand(v, v.layout, format_of(v.layout), true);
    return true;
  }

  // A stacked gradient is described once for all of its rows.
  bool describe_row(py::handle grad, int64_t index, dlpack::Tensor& view) {
    const auto [found, is_new] = stacked_.try_emplace(grad.ptr());
    dlpack::Tensor& whole = found->second;
    if (is_new && !(tensors_.describe(grad, whole) && tensors_.is_addressable(grad, whole))) {
      whole.ndim = 0;
    }
    if (whole.ndim == 0 || index >= whole.shape[0]) return false;
    view = whole.row(index);
    return true;
  }

  bool read_grad(const Visit& v, py::handle grad, Walk& walk) {
    if (!tensors_.placed_alike(grad, v.param)) return false;
    const py::object local = tensors_.local_of(grad);
    const int64_t index = walk.grad_rows ? PyLong_AsLongLong(item(walk.grad_rows, v.at).ptr()) : -1;
    dlpack::Tensor view;
    const bool readable =
        index >= 0 ? describe_row(local, index, view)
                   : tensors_.describe(local, view) && tensors_.is_addressable(local, view);
    if (!readable || !view.is_like(v.layout, v.fused)) return false;
    if (!v.fused) return view.dtype() == v.layout.dtype();
    if (format_of(view) < 0) return false;
    walk.mixed_grads |= view.dtype() != v.layout.dtype();
    row(v.at).grad = operand(v, view, format_of(view), walk.needs & Need::kWritesGrad);
    return true;
  }

  // State mostly lies in the order of the parameters, and a tensor's hash is Python code.
  py::object entries_of(py::handle param, Walk& walk) {
    if (PyDict_GET_SIZE(walk.state.ptr()) == 0) return empty_;
    PyObject *key, *found;
    Py_ssize_t next = walk.next_state;
    if (PyDict_Next(walk.state.ptr(), &next, &key, &found) && key == param.ptr()) {
      walk.next_state = next;
    } else if (!(found = PyDict_GetItemWithError(walk.state.ptr(), param.ptr()))) {
      if (PyErr_Occurred()) throw py::error_already_set();
    }
    return found && PyDict_Check(found) ? borrowed(found) : empty_;
  }

  // An entry is a suspect until the slow path has checked it at its present address. So is any
  // state that this plan sees for the first time, since it may be left over from other options.
  bool read_state(const Visit& v, int needs, bool trainable, Walk& walk, bool& has_state) {
    if (!(needs & kInState)) return true;
    const py::object entries = entries_of(v.param, walk);
    Position& position = positions_[v.at];
    int64_t* next_checked = checked_entries_.data() + v.at * most_entries_;
    has_state = PyDict_GET_SIZE(entries.ptr());
    if (has_state && !walk.checked && !position.has_checked_state) return false;
    for (const Entry& entry : kinds_[position.kind].entries) {
      int64_t& checked = *next_checked++;
      const bool wanted = entry.serves & needs;
      PyObject* value = wanted ? PyDict_GetItem(entries.ptr(), entry.key.ptr()) : nullptr;
      if (!value && wanted && trainable) return false;
      int64_t found = 0;
      if (value) {
        walk.state_tensors.append(value);
        dlpack::Tensor array;
        if (!tensors_.describe(tensors_.local_of(value), array) || !fits(v, entry, array)) {
          return false;
        }
        found = operand(v, array, array.bits == 64 ? Format::kFloat64 : entry.format, true);
        if (checked != found && !walk.checked) return false;
        checked = found;
      }
      if (v.fused) cells(v.at)[entry.column] = found;
    }
    position.has_checked_state = true;
    return true;
  }

  static bool fits(const Visit& v, const Entry& entry, const dlpack::Tensor& array) {
    // One number may be float32 or float64: it is read by its format.
    const bool is_number = !entry.code && (array.dtype() == kFloat32 || array.dtype() == kFloat64);
    if (!is_number && array.dtype() != entry.code) return false;
    if (entry.size == Size::kLikeParam) return array.is_like(v.layout, v.fused);
    const int64_t size =
        entry.size == Size::kPerBlock ? (v.numel + kBlock - 1) / kBlock : entry.size;
    return array.device() == v.layout.device() && array.numel() == size;
  }

  void mark_written(py::handle tensor, Walk& walk) const {
    walk.written.append(tensor);
    if (tensors_.is_sharded(tensor)) walk.written.append(tensors_.local_of(tensor));
  }

  // The spans are sorted only when one of them has moved.
  py::list overlapping() {
    py::list found;
    uint64_t sum = 0;
    for (const Span& span : spans_) {
      Fingerprint print{uint64_t(span.begin) * 31};
      print.add(span.end), sum += print.value;
    }
    if (sum == known_apart_) return found;
    std::sort(spans_.begin(), spans_.end(), [](auto& a, auto& b) { return a.begin < b.begin; });
    Span furthest{};
    for (const Span& span : spans_) {
      if (span.begin < furthest.end) found.append(span.position), found.append(furthest.position);
      if (span.end > furthest.end) furthest = span;
    }
    if (found.empty()) known_apart_ = sum;
    return found;
  }

  const py::object module_, result_type_, args_;
  TensorReader tensors_;
  Number* const numbers_;
  ModelArgs* const models_;
  int64_t* const rows_;
  const int64_t row_words_;
  const size_t model_count_;
  std::vector<size_t> option_starts_;
  // For each position and entry: the operand that the slow path last found sound.
  std::vector<int64_t> checked_entries_;
  size_t most_entries_ = 0;
  std::unordered_map<PyObject*, OptionReader> distinct_readers_;
  std::vector<const OptionReader*> readers_;
  std::vector<Kind> kinds_;
  std::vector<Position> positions_;
  std::vector<Span> spans_;
  std::unordered_map<PyObject*, dlpack::Tensor> stacked_;
  int64_t switches_ = 0;
  uint64_t known_apart_ = 0;
  const py::object empty_ = py::dict();
};

}  // namespace

void bind_guard(py::module_& module) {
  py::class_<Guard>(module, "Guard", py::module_local())
      .def(py::init<py::handle, const py::list&>())
      .def("read", &Guard::read);
}

}  // namespace mmopt
