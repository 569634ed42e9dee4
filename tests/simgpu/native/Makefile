# Builds the simulated GPU into OUT, for the CPU build of torch that PYTHON has.
PYTHON ?= python3
OUT ?= build

TORCH := $(shell $(PYTHON) -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])")
PYTHON_HEADERS := $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_path('include'))")
INCLUDES := -isystem $(TORCH)/include -isystem $(TORCH)/include/torch/csrc/api/include -isystem $(PYTHON_HEADERS)
LIBRARIES := -L$(TORCH)/lib -Wl,-rpath,$(TORCH)/lib -lc10 -ltorch_cpu

all: $(OUT)/libsimgpu.so $(OUT)/_simgpu.so

# Two libraries, because the device must be registered before torch's Python side is loaded.
$(OUT)/libsimgpu.so: $(addprefix $(OUT)/, kernels.o device.o memory.o streams.o)
	$(CXX) -shared $^ -o $@ $(LIBRARIES)

$(OUT)/_simgpu.so: $(addprefix $(OUT)/, bindings.o backend.o communicator.o)
	$(CXX) -shared $^ -o $@ $(LIBRARIES) -ltorch_python

$(OUT)/%.o: %.cpp $(wildcard *.h)
	mkdir -p $(OUT)
	$(CXX) -std=c++20 -O1 -fPIC $(INCLUDES) -c $< -o $@
