"""Every private name of torch that the package uses, by the feature that needs it.

A name that is gone becomes `Absent`, and turns its feature off when the package is activated.
"""

from __future__ import annotations

import inspect

import torch

from compile_safe_log._dynamo.internals import protocols
from compile_safe_log._dynamo.internals.lookup import Finder

_core = Finder()

# Tracing.
InstructionTranslatorBase = _core(".symbolic_convert:InstructionTranslatorBase")
InstructionTranslator = _core(".symbolic_convert:InstructionTranslator", "current_tx")
InliningInstructionTranslator = _core(".symbolic_convert:InliningInstructionTranslator", "parent")
SpeculationLog = _core(".symbolic_convert:SpeculationLog", "clear")
OutputGraph = _core(".output_graph:OutputGraph")
SubgraphTracer = _core(".output_graph:SubgraphTracer")
SideEffects = _core(".side_effects:SideEffects", "id_to_variable store_attr_mutations tensor_hooks")
_core(".side_effects:SideEffects", "output_graph_weakref is_attribute_mutation")
PyCodegen = _core(".codegen:PyCodegen")
Instruction = _core(".bytecode_transformation:Instruction")
create_instruction = _core(".bytecode_transformation:create_instruction")
create_call_function = _core(".bytecode_transformation:create_call_function")
create_dup_top = _core(".bytecode_transformation:create_dup_top")
config = _core(".config", "suppress_errors")
IGNORED_FUNCTIONS = _core.member(config, "ignore_logging_functions|ignore_logger_methods")
_core.since(2, 13).member(config, "ignore_logging_functions")
ERROR_ON_BREAK = _core.since(2, 9).member(InstructionTranslatorBase, "error_on_graph_break")
PACKAGE = _core.since(2, 9).member(OutputGraph, "package")
GENERIC_CONTEXTS = _core.since(2, 9).member(
    InstructionTranslatorBase, "active_generic_context_managers"
)
STORE_IN_DICT = _core.since(2, 13).member(SideEffects, "store_instance_dict_attr")
unpack_iterable = _core.since(2, 13)(".utils:unpack_iterable")
skip_code = _core(".eval_frame:skip_code")
input_codes = Finder("reset")(".convert_frame:input_codes", "seen")

TorchDynamoException = _core(".exc:TorchDynamoException")
RestartAnalysis = _core(".exc:RestartAnalysis")
SpeculationRestartAnalysis = _core(".exc:SpeculationRestartAnalysis")
SkipFrame = _core(".exc:SkipFrame")
Unsupported = _core(".exc:Unsupported")
UserError = _core(".exc:UserError")
StepUnsupported = _core.since(2, 13)(".exc:StepUnsupported")
ObservedException = _core(".exc:ObservedException")
TorchRuntimeError = _core(".exc:TorchRuntimeError")
BackendCompilerFailed = _core(".exc:BackendCompilerFailed")
UncapturedHigherOrderOpError = _core(".exc:UncapturedHigherOrderOpError")

# Sources and guards.
AttrSource = _core(".source:AttrSource", "make_guard name member")
GetItemSource = _core(".source:GetItemSource", "base index")
LocalSource = _core(".source:LocalSource")
NumpyTensorSource = _core(".source:NumpyTensorSource")
_core(".source:SyntheticLocalSource", "local_name")
TypeSource = _core(".source:TypeSource")
_core("torch._guards:Guard", "originating_source")
_core(".source:GlobalSource", "global_name")
install_guard = _core(".guards:install_guard")
GuardBuilder = _core(
    ".guards:GuardBuilder", "TYPE_MATCH ID_MATCH CONSTANT_MATCH NOT_PRESENT_IN_GENERIC_DICT"
)
_guards = Finder("compilation")
_guards(".guards:GuardBuilder", "get_guard_manager add_python_lambda_leaf_guard_to_root")
GuardManager = _guards("torch._C:_dynamo.guards.GuardManager", "add_lambda_guard")
Guard = _guards("torch._guards:Guard", "name user_stack")
code_context = _guards(".code_context:code_context", "get_context")
get_closure_vars = _guards(".guards:_get_closure_vars")
GUARD_FILTER = _guards.since(2, 9).member(_guards(".hooks:Hooks"), "guard_filter_fn")

# Variables.
VariableTracker = _core(".variables.base:VariableTracker", "build visit _nonvar_fields")
LazyVariableTracker = _core(
    ".variables.lazy:LazyVariableTracker", "create is_realized unwrap peek_type _cache"
)
LazyCache = _core(".variables.lazy:LazyCache", "value source vt")
LazySymNodeFormatString = _core(".variables.lazy:LazySymNodeFormatString")
ComputedLazyCache = _core.since(2, 16)(".variables.lazy:ComputedLazyCache", "op args")
AttributeMutationNew = _core(".variables.base:AttributeMutationNew")
ValueMutationNew = _core(".variables.base:ValueMutationNew")
ConstantVariable = _core(".variables:ConstantVariable", "create value")
TensorVariable = _core(".variables:TensorVariable", "proxy")
NumpyNdarrayVariable = _core(".variables:NumpyNdarrayVariable")
UnspecializedPythonVariable = _core(".variables:UnspecializedPythonVariable", "need_unwrap")
SymNodeVariable = _core(".variables.tensor:SymNodeVariable", "sym_num")
wrap_fx_proxy = _core(".variables.builder:wrap_fx_proxy")
StringFormatVariable = _core(
    ".variables.misc:StringFormatVariable", "format_string sym_args sym_kwargs"
)
ListVariable = _core(".variables:ListVariable", "items")
TupleVariable = _core(".variables:TupleVariable", "items")
SliceVariable = _core(".variables:SliceVariable", "items")
DequeVariable = _core(".variables.lists:DequeVariable", "items maxlen")
ConstDictVariable = _core(".variables:ConstDictVariable", "items original_items")
SetVariable = _core(
    ".variables.sets:SetVariable|.variables.dicts:SetVariable", "items original_items"
)
HashableTracker = _core(
    ".variables.hashable:HashableTracker|.variables:ConstDictVariable._HashableTracker", "vt"
)
DefaultDictVariable = _core(".variables:DefaultDictVariable", "default_factory")
DictViewVariable = _core(".variables.dicts:DictViewVariable|.variables.dicts:DictView", "dv_dict")
IteratorVariable = _core(".variables.iter:IteratorVariable")
ListIteratorVariable = _core(".variables.lists:ListIteratorVariable")
LocalGeneratorObjectVariable = _core.since(2, 9)(
    ".variables.functions:LocalGeneratorObjectVariable", "get_code"
)
UserDefinedObjectVariable = _core(".variables:UserDefinedObjectVariable", "value")
_Dict = _core.since(2, 9)(".variables.user_defined:UserDefinedDictVariable")
_Exception = _core.since(2, 9)(".variables.user_defined:UserDefinedExceptionObjectVariable")
# Where an instance of a subclass of dict, list, set or an exception keeps its builtin part.
_core.since(2, 13).until(2, 13).member(_Dict, "_base_vt")
_core.until(2, 9).member(_Dict, "_dict_vt")
_core.until(2, 13).member(_Exception, "exc_vt|_base_vt")
BUILTIN_PARTS = "_base_vt", "_dict_vt", "_list_vt", "_set_vt", "exc_vt"
ExceptionVariable = _core(
    ".variables.exception:ExceptionVariable|.variables.misc:ExceptionVariable", "exc_type args"
)
BuiltinVariable = _core(".variables:BuiltinVariable")
BaseBuiltinVariable = _core.since(2, 13)(
    ".variables.builtin:BaseBuiltinVariable|.variables:TypeVariable"
)
UserFunctionVariable = _core(".variables:UserFunctionVariable", "fn")
PolyfilledFunctionVariable = _core(".variables:PolyfilledFunctionVariable", "fn")
UserMethodVariable = _core(".variables:UserMethodVariable")
METHOD_FUNCTION = _core.member(UserMethodVariable, "im_func|fn")
METHOD_SELF = _core.member(UserMethodVariable, "im_self|obj")
WrapperUserFunctionVariable = _core(
    ".variables.functions:WrapperUserFunctionVariable", "wrapper_obj attr_to_trace"
)
WrapperUserMethodVariable = _core.since(2, 9)(
    ".variables.functions:WrapperUserMethodVariable", "obj"
)
FunctoolsPartialVariable = _core(
    ".variables.functions:FunctoolsPartialVariable", "func args keywords"
)
GetAttrVariable = _core(".variables:GetAttrVariable", "obj name")
CallMethodVariable = _core.since(2, 16)(".variables.misc:CallMethodVariable", "obj method_name")
BoundBuiltinMethodVariable = _core.since(2, 13)(
    ".variables:BoundBuiltinMethodVariable", "obj descriptor"
)
SuperVariable = _core(".variables:SuperVariable", "typevar objvar")
LoggingLoggerVariable = _core(".variables.misc:LoggingLoggerVariable", "value")
NewGlobalVariable = _core(".variables:NewGlobalVariable")
PythonModuleVariable = _core(".variables:PythonModuleVariable")
CellVariable = _core(".variables:CellVariable", "pre_existing_contents")
DeletedVariable = _core(".variables:DeletedVariable")
RemovableHandleVariable = _core(".variables:RemovableHandleVariable")
_core.since(2, 13).member(LazyVariableTracker, "lazy_isinstance")
TorchFunctionModeStackVariable = _core(".variables.torch_function:TorchFunctionModeStackVariable")
WithExitFunctionVariable = _core(".variables:WithExitFunctionVariable", "ctx")
GenericContextWrappingVariable = _core(
    ".variables.ctx_manager:GenericContextWrappingVariable", "cm_obj"
)
CatchWarningsCtxManagerVariable = _core(".variables:CatchWarningsCtxManagerVariable")
StreamContextVariable = _core(".variables:StreamContextVariable")
StreamVariable = _core(".variables:StreamVariable")
_core.until(2, 9).member(VariableTracker, "force_unpack_var_sequence")

MODULE_FIELDS = frozenset(vars(torch.nn.Module()))

# Tensors and graphs.
OpOverload = _core("torch._ops:OpOverload", "_schema")
OpOverloadPacket = _core("torch._ops:OpOverloadPacket", "overloads")
HigherOrderOperator = _core("torch._ops:HigherOrderOperator")
is_functorch_wrapped_tensor = _core("torch._C:_functorch.is_functorch_wrapped_tensor")
peek_interpreter_stack = _core("torch._C:_functorch.peek_interpreter_stack")
set_grad_enabled = _core("torch._C:_set_grad_enabled")
_core("torch:UntypedStorage", "_cdata")
_core("torch.fx:Node", "_erased")
_core(".variables.builder:GraphArg", "example source")
VariableBuilder = _core(".variables.builder:VariableBuilder", "tx source")
_core.mention(VariableBuilder, "wrap_tensor", "GraphArg")
SUBGRAPH_OPERATOR = _core.member(SubgraphTracer, "source_target|source_fn_stack")
SUBGRAPH_DESCRIPTION = _core.since(2, 13).member(SubgraphTracer, "description")

for _protocol, _classes in {
    protocols.Variable: (VariableTracker,),
    protocols.Instruction: (Instruction,),
    protocols.Tracer: (SubgraphTracer,),
    protocols.Output: (OutputGraph,),
    protocols.Translator: (InstructionTranslator,),
    protocols.Codegen: (PyCodegen,),
}.items():
    for _name in (*inspect.get_annotations(_protocol), *vars(_protocol)):
        if not _name.startswith("_"):
            _core.member(_classes, _name)

# The seams without which nothing works.
RUN = _core.place(InstructionTranslator, "run", "self")
COMPILE_SUBGRAPH = _core.place(OutputGraph, "compile_subgraph", "self tx")
CODEGEN_SUFFIX = _core.place(OutputGraph, "codegen_suffix", "self tx stack_values cg")
_core.mention(OutputGraph, "codegen_suffix", "debug_locals")
CALL_FUNCTION = _core.place(InstructionTranslatorBase, "call_function", "self fn args kwargs")
LOAD_ATTRIBUTE = _core.place(InstructionTranslatorBase, "_load_attr", "self")
CALL_WRAPPER = _core.place(WrapperUserFunctionVariable, "call_function", "self tx args kwargs")
STORE_ATTRIBUTE = _core.place(SideEffects, "store_attr", "self item name value")
MUTATION = _core.place(SideEffects, "mutation", "self var")
BUILD_VARIABLE = _core.place(VariableBuilder, "__call__", "self value")
_shapes = _core("torch.fx.experimental.symbolic_shapes:ShapeEnv")
_core.mention(_shapes, "_init", "guards")
_core.mention(_shapes, "_init", "num_deferred_runtime_asserts")

# The other seams, and the features that are not seams.
CONVERT_FRAME = _guards.place(
    _guards(".convert_frame:ConvertFrameAssert"),
    "__call__",
    "self frame cache_entry hooks frame_state",
)
EXCEEDS_LIMIT = _guards.place(
    _guards(".convert_frame"), "exceeds_recompile_limit|exceeds_cache_size_limit", "cache_size"
)
VERSION_COUNT = _guards.member(
    _guards(".cache_size:CacheSizeRelevantForFrame"), "num_cache_entries_with_same_id_matched_objs"
)
_guards(".guards:GuardManagerWrapper", "check_verbose")
Finder("opcodes").member(InstructionTranslatorBase, "dispatch_table")
livevars_analysis = Finder("branches")(".bytecode_analysis:livevars_analysis")
NullVariable = Finder("branches")(".variables.misc:NullVariable")
IS_COMPILING = [Finder("branches")(path) for path in (":is_compiling", "torch._utils:is_compiling")]
cache_entries = _guards(".eval_frame:_debug_get_cache_entry_list")

_closures = Finder("closures")
LOAD_CELL = _closures.place(SideEffects, "load_cell", "self cellvar")
CHECK_INLINING = _closures.place(_closures(".trace_rules"), "check_verbose", "obj")
NAME_ARGUMENTS = _closures.place(
    _closures(".variables.higher_order_ops"), "maybe_positional_arg_names", "func"
)
SkipResult = _closures(".trace_rules:SkipResult")
NestedUserFunctionVariable = _closures(
    ".variables:NestedUserFunctionVariable", "closure get_code get_function f_globals"
)
LocalGeneratorFunctionVariable = _closures.since(2, 9)(
    ".variables.functions:LocalGeneratorFunctionVariable", "vt"
)

_exceptions = Finder("exceptions")
HANDLE_EXCEPTION = _exceptions.place(InstructionTranslatorBase, "exception_handler", "self")
EXCEPTION_STACK = _exceptions.member(InstructionTranslatorBase, "exn_vt_stack")
ExceptionStack = _exceptions.since(2, 9)(".symbolic_convert:ExceptionStack", "_current_exception")

REMOVE_UNUSED = Finder("dead_code").place(OutputGraph, "remove_unused_graphargs", "self")
_errors = Finder("graph_errors")
CALL_BACKEND = _errors.place(OutputGraph, "call_user_compiler", "self gm")
CALL_GRAPH = _errors.place(OutputGraph, "compile_and_call_fx_graph", "self")
set_code_strategy = _errors.since(2, 9)(".eval_frame:set_code_exec_strategy")
locals_to_steal = _errors(".utils:get_locals_to_steal")
FakeTensor = _errors("torch._subclasses:FakeTensor")
saved_tensor_hooks = _errors.since(2, 9)("torch._C:_autograd._top_saved_tensors_default_hooks")
innermost_fn = _errors(".eval_frame:innermost_fn")

_frames = Finder("own_frames")
CHOOSE_FRAME = _frames.place(_frames(".convert_frame:CatchErrorsWrapper"), "__call__", "self frame")
ConvertFrameReturn = _frames.since(2, 9)(".types:ConvertFrameReturn", "frame_exec_strategy")
FrameExecStrategy = _frames.since(2, 9)(".types:FrameExecStrategy")
FrameAction = _frames.since(2, 9)(".types:FrameAction", "SKIP")
SKIP_WITH_CALLEES = _frames.until(2, 6)("torch._C:_dynamo.eval_frame.skip_code_recursive_flag")

_stance = Finder("stance").since(2, 9)
CHOOSE_CALLBACK = _stance.place(_stance(".eval_frame"), "_callback_from_stance")
_stance(".types:ConvertFrameReturn", "apply_to_code")
_stance(".guards:GuardManagerWrapper", "check")
_saved = Finder("saved_code").since(2, 9)
PACKAGE_KEY = _saved.place(_saved(".package:CompilePackage"), "source_id_from_fn")
LOAD_SAVED = _saved.place(torch.compiler, "load_compiled_function", "file")
_reuse = Finder("region_reuse").since(2, 13)
SAVE_REGION = _reuse.place(_reuse(".variables.invoke_subgraph"), "save_reuse_entry", "tx")

_backward = Finder("backward")
register_effect = _backward("torch._higher_order_ops.effects:_register_effectful_op")
EffectType = _backward("torch._higher_order_ops.effects:_EffectType", "ORDERED")
with_effects = _backward("torch._higher_order_ops.effects:with_effects")
kept_by_autograd = _backward(".compiled_autograd:_impure_targets")
REGISTER_HOOK = _backward.place(TensorVariable, "_method_register_hook")
PRUNE_AUTOGRAD = _backward.place(
    _backward(".compiled_autograd:AutogradCompilerInstance", "fx_tracer"), "dce", "self"
)
AutogradFunctionApply = Finder("function_outputs").since(2, 13)(
    "torch._functorch.autograd_function:AutogradFunctionApply"
)

_hooks = Finder("log_layers")
_hooks.member(config, "skip_nnmodule_hook_guards")
autograd_engine = _hooks("torch.autograd:Variable._execution_engine", "queue_callback")
are_transforms_active = _hooks("torch._C:_are_functorch_transforms_active")
is_legacy_batched = _hooks("torch._C:_functorch.is_legacy_batchedtensor")
current_graph_task = _hooks("torch._C:_current_graph_task_id")
_transfers = Finder("transfers")
print_options = _transfers("torch._tensor_str:PRINT_OPTS", "threshold edgeitems")
elements_as_text = _transfers("torch._tensor_str:_tensor_str")
counters = Finder("doctor")(".utils:counters")
FakeTensorMode = Finder("doctor")("torch._subclasses:FakeTensorMode")

# The flight recorder loads without torch, so it looks these up for itself.
if torch.distributed.is_available():
    _groups = Finder("collectives")
    _world = "torch.distributed.distributed_c10d:_world"
    _groups(_world, "pg_map pg_names pg_group_ranks pg_backend_config")
    _groups("torch.distributed:ProcessGroup", "_get_sequence_number_for_group _get_backend")
    _groups.since(2, 9)("torch._C:_distributed_c10d._dump_fr_trace_json")
    if torch.distributed.is_nccl_available():
        _groups("torch._C:_distributed_c10d._dump_nccl_trace_json")

_counter = Finder("counter")
_convert_frame = _counter(".convert_frame")
COMPILE = _counter.place(_convert_frame, "_compile", "code")
ATTEMPT = _counter.place(_convert_frame, "transform_code_object")
RECOMPILE_CAUSES = _counter.place(
    _convert_frame, "get_and_maybe_log_recompilation_reasons|get_and_maybe_log_recompilation_reason"
)
CREATE_ERROR = _counter.place(_counter(".exc:TorchDynamoException"), "__init__", "self")
FAIL_SPECULATION = _counter.place(
    _counter(".symbolic_convert:SpeculationEntry"), "fail_and_restart_analysis"
)
CUT_GRAPH = _counter.place(OutputGraph, "compile_subgraph")
RUN_BACKEND = _counter.place(OutputGraph, "call_user_compiler")
GraphCompileReason = _counter(".output_graph:GraphCompileReason", "reason graph_break")
eval_frame = _counter(".eval_frame")
for _error in "Unsupported", "UserError", "SkipFrame", "RestartAnalysis":
    _counter(f".exc:{_error}")
_counter(
    ".symbolic_convert:InstructionTranslator", "current_tx symbolic_locals current_instruction"
)
_counter(".output_graph:OutputGraph", "_current_tx current_tx")
