// Queues as another library would make them.
#include <sycl/detail/core.hpp>
#include <sycl/properties/queue_properties.hpp>

#pragma GCC visibility push(default)
extern "C" sycl::queue* make_queue(const sycl::queue* model, bool in_order, bool own_context) {
  const sycl::device device = model->get_device();
  const sycl::context context = own_context ? sycl::context(device) : model->get_context();
  return in_order ? new sycl::queue(context, device, sycl::property::queue::in_order()) : new sycl::queue(context, device);
}

extern "C" void destroy_queue(sycl::queue* queue) { delete queue; }
#pragma GCC visibility pop
