// The host's part of a step, in one call. mmopt/plan/guard.py holds the same in Python, and says
// what goes in and comes out.
//
// It walks the live groups and state, checks each tensor that the step will touch, and writes its
// addresses into its row. So a tensor that moves costs nothing more. It keeps fingerprints, not
// references, so state that the user drops or offloads is freed at once.
#include "guard/guard.h"

#include <algorithm>

#include "guard/glance.h"
#include "guard/options.h"
#include "guard/tensors.h"
#include "layout.h"

namespace mmopt {
namespace {

// Below this an address may be an offset into freed storage.
constexpr int64_t kSurelyMapped = int64_t(1) << 40;
constexpr int kFloat32 = dlpack::kFloat << 8 | 32, kFloat64 = dlpack::kFloat << 8 | 64;

int64_t identity(py::handle object) { return reinterpret_cast<int64_t>(object.ptr()); }

// Negative for a dtype that no kernel takes.
int64_t format_of(const dlpack::Tensor& tensor) {
  if (tensor.dtype() == kFloat32) return Format::kFloat32;
  if (tensor.dtype() == (dlpack::kFloat << 8 | 16)) return Format::kFloat16;
  return tensor.code == dlpack::kBfloat ? Format::kBfloat16 : -1;
}

template <class T>
T* table(py::handle terms, const char* name) {
  return reinterpret_cast<T*>(terms.attr(name).cast<int64_t>());
}

class Guard {
 public:
  explicit Guard(py::handle terms)
      : module_(py::module_::import("mmopt.plan.guard")),
        tensors_(module_.attr("tensors")),
        glancer_(py::module_::import("mmopt.plan.records")),
        numbers_(table<Number>(terms, "numbers")),
        models_(table<ModelArgs>(terms, "model_args")),
        rows_(table<int64_t>(terms, "rows")),
        sources_(table<SourceRow>(terms, "sources")),
        row_list_(table<int64_t>(terms, "row_list")),
        row_words_(terms.attr("row_words").cast<int64_t>()),
        model_count_(terms.attr("model_count").cast<int64_t>()),
        reader_of_group_(terms.attr("reader_of_group").cast<std::vector<int>>()),
        sizes_(terms.attr("sizes").cast<std::vector<Py_ssize_t>>()),
        last_(terms.attr("source_count").cast<size_t>()) {
    for (const py::handle reader : terms.attr("readers")) {
      readers_.emplace_back(module_, reader[py::int_(0)], reader[py::int_(1)]);
    }
  }

  int add_kind(bool fused, py::iterable entries) {
    Kind kind{fused};
    for (const py::handle entry : entries) {
      const auto number = [&](const char* name) { return entry.attr(name).cast<int64_t>(); };
      kind.entries.push_back({entry.attr("key"), number("column"), number("code"), number("size"),
                              number("serves"), number("format")});
    }
    kinds_.push_back(std::move(kind));
    return int(kinds_.size()) - 1;
  }

  py::object read(py::handle groups, py::handle state, py::handle stacked, py::handle grads,
                  int wants) {
    if (!PyDict_Check(state.ptr())) throw py::type_error("an optimizer's state must be a dict");
    Walk walk{state, grads, wants | Wants::kNew};
    const py::tuple group_list = owned(PySequence_Tuple(groups.ptr()));
    if (group_list.size() != sizes_.size() || !switches_hold(group_list)) return py::none();
    if (!grads.is_none() && (!PyList_Check(grads.ptr()) || py::len(grads) != last_.size())) {
      return py::none();
    }
    tensors_.rewind();
    visited_.clear(), spans_sum_ = 0;
    for (int64_t i = 0; i < model_count_; ++i) models_[i].has_grad = 0;

    int64_t number = 2, source = 0;
    bool any_moves = false;
    for (size_t index = 0; index < sizes_.size(); ++index) {
      const py::handle group = PyTuple_GET_ITEM(group_list.ptr(), index);
      const Number* rates = numbers_ + number;
      number = readers_[reader_of_group_[index]].read(group, numbers_, number, walk.on_device);
      walk.moves =
          wants & Wants::kAnyRate || rates[Rates::kLr].value * rates[Rates::kLrFactor].value;
      any_moves |= walk.moves;
      const py::object params = group[params_];
      if (Py_ssize_t(py::len(params)) != sizes_[index]) return py::none();
      if (stacked.is_none() && !visit_all(params, source, walk)) return py::none();
    }
    walk.moves = any_moves;
    if (!stacked.is_none() && !visit_all(stacked, source, walk)) return py::none();
    if (source != int64_t(last_.size())) return py::none();
    return py::make_tuple(walk.held, walk.written, walk.unplaced, walk.stateless, walk.doubtful,
                          overlapping(), walk.on_device, walk.seen);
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

  struct Span {
    int64_t begin, end, source;
  };

  // What a source was when it was last read.
  struct Last {
    int64_t tensor;
    int64_t glance;                  // at it and its state, if all was well
    int64_t grad_form, grad_offset;  // the gradient's operand, less its storage's address
    uint64_t spans_sum;
    int64_t address, grad, grad_address;
    std::vector<Span> spans;  // what kernels write
  };

  struct Walk {
    py::handle state, grads;
    int wants;
    bool moves = false;
    py::list held{}, written{}, unplaced{}, stateless{}, doubtful{}, on_device{};
    int seen = 0;
  };

  // The source that is being read.
  struct Visit {
    int64_t index;
    SourceRow& source;
    py::handle tensor;
    dlpack::Tensor layout;
    int64_t numel;  // of one slice
    bool fused, has_no_state;
  };

  bool switches_hold(const py::tuple& groups) {
    Fingerprint print;
    for (size_t index = 0; index < sizes_.size(); ++index) {
      const py::handle group = PyTuple_GET_ITEM(groups.ptr(), index);
      if (!PyDict_Check(group.ptr())) throw py::type_error("a parameter group must be a dict");
      readers_[reader_of_group_[index]].add_switches(group, print);
    }
    if (!switches_) switches_ = print.nonzero();
    return switches_ == print.nonzero();
  }

  bool visit_all(py::handle params, int64_t& source, Walk& walk) {
    const py::tuple list = owned(PySequence_Tuple(params.ptr()));
    if (source + list.size() > last_.size()) return false;
    walk.held.append(list);
    for (size_t i = 0; i < list.size(); ++i) visit(PyTuple_GET_ITEM(list.ptr(), i), source++, walk);
    return true;
  }

  template <class Body>
  void for_each_row(const SourceRow& source, const Body& body) {
    for (int64_t slice = 0; slice < std::max<int64_t>(source.slices, 1); ++slice) {
      body(rows_ + row_list_[source.first + slice] * row_words_, slice);
    }
  }

  static TensorRow& row(int64_t* cells) { return *reinterpret_cast<TensorRow*>(cells); }

  void set(const SourceRow& source, int64_t column, int64_t first, int64_t stride = 0) {
    for_each_row(source, [&](int64_t* cells, int64_t i) { cells[column] = first + i * stride; });
  }

  // `elements` are those of one slice.
  void bind(const Visit& v, int64_t column, const dlpack::Tensor& array, int64_t format,
            int64_t elements, bool written) {
    const int64_t address = elements ? array.address() : 0, stride = elements * array.bits / 8;
    set(v.source, column, address | format << kFormatShift, stride);
    if (written && elements) {
      const Span span{address, address + stride * std::max<int64_t>(v.source.slices, 1), v.index};
      Fingerprint print{uint64_t(span.begin) * 31 + span.end};
      print.add(span.source);
      last_[v.index].spans.push_back(span), last_[v.index].spans_sum += print.value;
    }
  }

  static constexpr int64_t kGrad = offsetof(TensorRow, grad) / 8;
  static constexpr int64_t kParam = offsetof(TensorRow, param) / 8;

  void visit(py::handle tensor, int64_t index, Walk& walk) {
    SourceRow& source = sources_[index];
    if (last_[index].tensor != identity(tensor)) walk.seen |= Seen::kOtherTensor;
    last_[index].tensor = identity(tensor);
    const py::object grad = walk.grads.is_none()
                                ? tensors_.grad_of(tensor)
                                : borrowed(PyList_GET_ITEM(walk.grads.ptr(), index));
    const bool has_grad = !grad.is_none();
    bool trainable = true;
    if (has_grad) {
      walk.seen |= Seen::kGrad;
      walk.held.append(grad);
      for_each_row(source, [&](int64_t* cells, int64_t) {
        models_[row(cells).model].has_grad = 1, row(cells).grad = 0;
      });
    } else {
      set(source, kGrad, NoGrad::kIdle);
      if (!(source.visits & walk.wants)) return;
      trainable = tensors_.requires_grad(tensor);
    }
    const int64_t glance = has_grad ? glance_at(tensor, source, walk) : 0;
    if (!is_as_it_was(index, glance, grad) && !look_closely(tensor, index, grad, trainable, walk))
      return;
    last_[index].glance = glance;
    visited_.push_back(index), spans_sum_ += last_[index].spans_sum;
    if (has_grad && walk.wants & Wants::kWritesGrad) mark_written(grad, walk);
    const bool stepped = has_grad && walk.wants & Wants::kRule;
    const bool moved = stepped || source.visits & walk.wants & (Wants::kSync | Wants::kSlow);
    if (moved && trainable && walk.moves) mark_written(tensor, walk);
  }

  py::object entries_of(py::handle tensor, const Walk& walk) {
    // A tensor's hash is its address, and asking it would run Python.
    PyObject* found = _PyDict_GetItem_KnownHash(walk.state.ptr(), tensor.ptr(), identity(tensor));
    if (!found && PyErr_Occurred()) throw py::error_already_set();
    const py::handle entries = found && PyDict_Check(found) ? found : empty_.ptr();
    tensors_.pass(entries.ptr(), reinterpret_cast<PyDictObject*>(entries.ptr())->ma_keys);
    return borrowed(entries);
  }

  // A fingerprint of all that a row depends on but the gradient; 0 if that takes a closer look.
  int64_t glance_at(py::handle tensor, const SourceRow& source, Walk& walk) {
    if (source.kind < 0 || walk.wants & Wants::kWritesGrad || !tensors_.is_plain(tensor)) return 0;
    Fingerprint print{uint64_t(source.state_print) + (source.kind << 8 | walk.wants)};
    const auto add = [&](py::handle each) {
      const Glancer::Glance glance = glancer_.at(each, tensors_);
      print.add(glance.form), print.add(glance.data);
      return glance.form != 0;
    };
    if (!add(tensor)) return 0;
    const py::object entries = entries_of(tensor, walk);
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(entries.ptr(), &at, &key, &value);) {
      if (!PyUnicode_CheckExact(key)) return 0;
      print.add(py::hash(key));
      if (PyLong_CheckExact(value)) continue;
      if (!tensors_.is_exact(value) || !add(value)) return 0;
      walk.held.append(value);
    }
    return print.nonzero();
  }

  // If so the row stands, and needs only the address of this step's gradient.
  bool is_as_it_was(int64_t index, int64_t glance, py::handle grad) {
    const Last& last = last_[index];
    if (!glance || glance != last.glance || !last.grad_form || !tensors_.is_exact(grad))
      return false;
    const Glancer::Glance now = glancer_.at(grad, tensors_);
    if (now.form != last.grad_form || !now.data) return false;
    const SourceRow& source = sources_[index];
    const int64_t operand = now.data + last.grad_offset;
    const int64_t itemsize = operand >> kFormatShift == Format::kFloat32 ? 4 : 2;
    for_each_row(source, [&](int64_t* cells, int64_t slice) {
      row(cells).grad = operand + slice * row(cells).numel * itemsize;
    });
    return true;
  }

  // Asks torch, checks, and writes the row. True if kernels are to take it.
  bool look_closely(py::handle tensor, int64_t index, py::handle grad, bool trainable, Walk& walk) {
    SourceRow& source = sources_[index];
    Last& last = last_[index];
    last.glance = last.grad_form = last.spans_sum = 0, last.spans.clear();
    const bool has_grad = !grad.is_none();
    const bool only_new = !has_grad && !(source.visits & walk.wants & ~Wants::kNew);
    source.visits &= ~Wants::kNew;

    const py::object local = tensors_.local_of(tensor);
    Visit v{index, source, tensor};
    const bool plain = tensors_.describe(local, v.layout);
    const bool was_placed = source.kind >= 0;
    note_shape(v, plain);
    if (source.kind < 0) {
      if (trainable || was_placed) walk.unplaced.append(index);
      return false;
    }
    if (only_new) return false;
    if (!has_grad) set(source, kGrad, trainable ? NoGrad::kTrainable : NoGrad::kFrozen);
    v.fused = kinds_[source.kind].fused;
    if (!plain || (has_grad && !read_grad(v, grad, walk)) || !read_param(v, local, walk)) {
      walk.doubtful.append(index);
      return false;
    }
    if (!read_state(v, has_grad, trainable, walk)) {
      const bool is_first =
          v.has_no_state && has_grad && walk.wants & Wants::kRule && !source.slices;
      (is_first ? walk.stateless : walk.doubtful).append(index);
      return false;
    }
    return v.fused;
  }

  // A tensor that is no longer what the plan took it for has to be placed again.
  void note_shape(Visit& v, bool plain) {
    Fingerprint print;
    const bool sharded = tensors_.is_sharded(v.tensor);
    if (plain) {
      print.add(v.layout.device() << 24 | v.layout.dtype() << 1 | sharded);
      for (int axis = 0; axis < v.layout.ndim; ++axis) {
        const int64_t size = v.layout.shape[axis];
        print.add(size ^ (size == 1 ? 0 : v.layout.strides[axis]) * 0x100000001B3);
      }
      v.numel = v.source.slices ? v.layout.numel() / v.source.slices : v.layout.numel();
    } else {
      print.add(module_.attr("shape_print")(v.tensor).cast<int64_t>());
    }
    if (v.source.shape_print == print.nonzero()) return;
    v.source.shape_print = print.nonzero(), v.source.kind = -1, v.source.sort = 0;
    last_[v.index].address = -1;
    if (!plain) return;
    set(v.source, offsetof(TensorRow, numel) / 8, v.numel);
    if (sharded || !v.layout.is_dense()) return;
    v.source.sort = (v.layout.device() << 16 | v.layout.dtype()) << 1 | (v.numel < kLeastCoded);
  }

  bool read_param(const Visit& v, py::handle local, const Walk& walk) {
    if (!(walk.wants & ~(Wants::kNew | Wants::kWritesGrad))) return true;
    if (last_[v.index].address != v.layout.address()) {
      const bool is_sound =
          v.fused && tensors_.fits_its_storage(local, v.layout) && !tensors_.is_negated(local);
      if (!is_sound && !tensors_.is_usable(local)) return false;
    }
    last_[v.index].address = v.layout.address();
    if (v.fused) bind(v, kParam, v.layout, format_of(v.layout), v.numel, true);
    return true;
  }

  bool read_grad(const Visit& v, py::handle grad, Walk& walk) {
    if (!tensors_.placed_alike(grad, v.tensor)) return false;
    const py::object local = tensors_.local_of(grad);
    dlpack::Tensor view;
    if (!tensors_.describe(local, view) || !view.is_like(v.layout, v.fused)) return false;
    Last& last = last_[v.index];
    const int64_t address = view.address();
    const bool resized = last.grad == identity(local) && last.grad_address != address;
    const bool suspect = address < kSurelyMapped && (!address || tensors_.is_offset(local));
    const bool shrunk = resized && !tensors_.fits_its_storage(local, view);
    if ((suspect || shrunk) && !tensors_.is_usable(local)) return false;
    last.grad = identity(local), last.grad_address = address;
    if (!v.fused) return view.dtype() == v.layout.dtype();
    const int64_t format = format_of(view);
    if (format < 0 || tensors_.is_negated(local)) return false;
    if (view.dtype() != v.layout.dtype()) {
      walk.seen |= Seen::kMixedGrad;
    } else if (tensors_.is_exact(grad) && !(walk.wants & Wants::kWritesGrad)) {
      const Glancer::Glance glance = glancer_.at(grad, tensors_);
      last.grad_form = glance.form,
      last.grad_offset = (address | format << kFormatShift) - glance.data;
    }
    bind(v, kGrad, view, format, v.numel, walk.wants & Wants::kWritesGrad);
    return true;
  }

  bool read_state(Visit& v, bool has_grad, bool trainable, Walk& walk) {
    const int read = walk.wants & (has_grad ? ~0 : ~Wants::kRule);
    if (!(read & (Wants::kRule | Wants::kMaster | Wants::kAverage | Wants::kSlow))) return true;
    const py::object entries = entries_of(v.tensor, walk);
    Fingerprint print;
    print.add(PyDict_GET_SIZE(entries.ptr()));
    v.has_no_state = !PyDict_GET_SIZE(entries.ptr());
    for (const Entry& entry : kinds_[v.source.kind].entries) {
      const bool wanted = entry.serves & read;
      PyObject* value = wanted ? PyDict_GetItem(entries.ptr(), entry.key.ptr()) : nullptr;
      if (!value) {
        if (wanted && trainable) return false;
        if (v.fused) set(v.source, entry.column, 0);
        continue;
      }
      walk.held.append(value);
      dlpack::Tensor array;
      if (!tensors_.describe(tensors_.local_of(value), array) || !read_entry(v, entry, array)) {
        return false;
      }
      if (entry.serves & (Wants::kRule | Wants::kMaster)) print.add(array.address());
      if (v.numel && array.address() < kSurelyMapped && !tensors_.is_usable(value)) return false;
    }
    if (!(read & Wants::kRule)) return true;
    if (!v.source.state_print) v.source.state_print = print.nonzero();
    return v.source.state_print == print.nonzero();
  }

  bool read_entry(const Visit& v, const Entry& entry, const dlpack::Tensor& array) {
    const int64_t elements = entry.size == Size::kLikeParam  ? v.numel
                             : entry.size == Size::kPerBlock ? (v.numel + kBlock - 1) / kBlock
                                                             : entry.size;
    const bool fits = entry.size == Size::kLikeParam
                          ? array.is_like(v.layout, v.fused)
                          : array.device() == v.layout.device() &&
                                array.numel() == elements * std::max<int64_t>(v.source.slices, 1);
    // One number may be float32 or float64: it is read by its format.
    const bool is_number = !entry.code && (array.dtype() == kFloat32 || array.dtype() == kFloat64);
    if (!fits || !(is_number || array.dtype() == entry.code)) return false;
    const int64_t format = is_number && array.bits == 64 ? Format::kFloat64 : entry.format;
    if (v.fused) bind(v, entry.column, array, format, elements, true);
    return true;
  }

  void mark_written(py::handle tensor, Walk& walk) const {
    walk.written.append(tensor);
    if (tensors_.is_sharded(tensor)) walk.written.append(tensors_.local_of(tensor));
  }

  // The sources that share memory which kernels would write. Sorted only when something has moved.
  py::list overlapping() {
    py::list found;
    if (spans_sum_ == apart_) return found;
    std::vector<Span> spans;
    for (const int64_t i : visited_)
      spans.insert(spans.end(), last_[i].spans.begin(), last_[i].spans.end());
    std::sort(spans.begin(), spans.end(), [](auto& a, auto& b) { return a.begin < b.begin; });
    Span furthest{};
    for (const Span& span : spans) {
      if (span.begin < furthest.end) found.append(span.source), found.append(furthest.source);
      if (span.end > furthest.end) furthest = span;
    }
    if (found.empty()) apart_ = spans_sum_;
    return found;
  }

  const py::object module_;
  TensorReader tensors_;
  const Glancer glancer_;
  Number* const numbers_;
  ModelArgs* const models_;
  int64_t* const rows_;
  SourceRow* const sources_;
  const int64_t* const row_list_;
  const int64_t row_words_, model_count_;
  const std::vector<int> reader_of_group_;
  const std::vector<Py_ssize_t> sizes_;
  std::vector<Last> last_;
  std::vector<OptionReader> readers_;
  std::vector<Kind> kinds_;
  std::vector<int64_t> visited_;
  int64_t switches_ = 0;
  uint64_t spans_sum_ = 0, apart_ = 0;
  const py::object params_ = interned("params");
  const py::dict empty_;
};

}  // namespace

void bind_guard(py::module_& module) {
  py::class_<Guard>(module, "Guard", py::module_local())
      .def(py::init<py::handle>())
      .def("add_kind", &Guard::add_kind)
      .def("read", &Guard::read);
}

}  // namespace mmopt
